"""Mention the processes that died in a command which went on, and ended well."""

import bisect
import signal
from collections.abc import Sequence

from torchsan.findings import Finding
from torchsan.findings.rules.collective import RESTARTED
from torchsan.runlog import Event, Kind, of_kind
from torchsan.stored.typed_json import parse

MOST_TOLD = 10


def restart_note(events: Sequence[Event]) -> list[Finding]:
    """Make a note of the restarts. A death counts as one if a process that started after it has imported torch."""
    imported = {event.process for event in of_kind(events, Kind.TORCH_IMPORTED)}
    starts = {e.process: e.time for e in events if e.kind == Kind.PYTHON_STARTED and e.process in imported}
    last_start = max(starts.values(), default=0)
    seen_by_torchrun = of_kind(events, Kind.RANK_DIED)
    deaths: list[Event] = []
    for death in seen_by_torchrun or _last_words(events):
        is_first_of_attempt = not deaths or any(deaths[-1].time < start < death.time for start in starts.values())
        if death.time < last_start and is_first_of_attempt:
            deaths.append(death)
    if not deaths:
        return []
    times, steps = [death.time for death in deaths], [0] * (len(deaths) + 1)
    for event in events:
        if event.kind == Kind.STEP:
            attempt = bisect.bisect(times, starts.get(event.process, event.time))
            steps[attempt] = max(steps[attempt], parse(int, event.data["count"]))
    notes = [
        f"attempt {number} made at least {count} optimizer steps, and then {_how(death)}"
        for number, (count, death) in enumerate(zip(steps, deaths[:MOST_TOLD], strict=False), 1)
    ]
    return [
        Finding(
            RESTARTED,
            f"{_how(deaths[0])}, and the job was started again: there were {len(steps)} attempts",
            None,
            "find out what ended the earlier attempt; its output is above",
            notes=[*notes, f"attempt {len(steps)} made {steps[-1]} optimizer steps"],
            ranks=sorted({parse(int, death.data["rank"]) for death in deaths if death.kind == Kind.RANK_DIED}),
        )
    ]


def _last_words(events: Sequence[Event]) -> list[Event]:
    """The last event of each process that trained and then died, where no torchrun logged the deaths."""
    trainers = {event.process: event for event in of_kind(events, Kind.STEP)}
    crashes = [event for event in events if event.kind == Kind.UNCAUGHT and event.process in trainers]
    vanished = [event for event in trainers.values() if not event.data.get("at_exit")]
    return sorted([*crashes, *vanished], key=lambda event: event.time)


def _how(death: Event) -> str:
    if death.kind == Kind.UNCAUGHT:
        return f"a process died of {parse(str, death.data['error']).partition(':')[0]}"
    if death.kind == Kind.STEP:
        return "a process ended abruptly"
    status = parse(int, death.data["status"])
    cause = f"of {signal.Signals(-status).name}" if -status in set(signal.Signals) else f"with status {status}"
    return f"rank {death.data['rank']} died {cause}"
