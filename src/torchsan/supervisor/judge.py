"""From a run directory to a verdict. It needs nothing else, so it can be redone later."""

import os
import signal
import tempfile
from collections.abc import Iterator, Sequence

from torchsan.events import Event, EventReader, Kind, RunDirectory, UnreadableRun
from torchsan.findings import FileChange, Finding, Outcome, Problem, Verdict, merge_and_order
from torchsan.findings.records import parse
from torchsan.supervisor.raised import fatal_errors, swallowed_errors, unsurvived_errors
from torchsan.supervisor.ranks import RankWatch
from torchsan.supervisor.unobserved import nothing_observed

TORCH_MISSING = "No module named 'torch'"
TORCH_SCRATCH = ("torchelastic_", "torchinductor_", "pymp-", "pytorch-errorfile-")


def judge(runs: Sequence[RunDirectory], *, ranks: RankWatch | None = None, supervisor: str | None = None) -> Verdict:
    """Several directories are the nodes of one job. A supervisor passes its own name, and what it has read so far."""
    for run in runs:
        run.started()
    try:
        logs = {run: EventReader(run).read_new() for run in runs}
        events = sorted((event for log in logs.values() for event in log), key=lambda event: event.time)
        verdict = _verdict(events, ranks or RankWatch(runs), supervisor)
        verdict.files = [change for run, log in logs.items() for change in _files(run, log)]
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise UnreadableRun(f"{runs[0].path} holds a record that this torchsan cannot read ({error!r})") from error
    verdict.run_dir = runs[0].path
    return verdict


def is_over(run: RunDirectory) -> bool:
    """Whether every supervisor that has used the directory is done with it."""
    events = EventReader(run).read_new()
    return 0 < len(_of(events, Kind.COMMAND_STARTED)) <= len(_of(events, Kind.COMMAND_ENDED))


def _verdict(events: Sequence[Event], ranks: RankWatch, supervisor: str | None) -> Verdict:
    status, interrupted_by = _ending(events, supervisor)
    stopped = {event.process for event in _of(events, Kind.STEP_LIMIT)}
    has_crashed_stopping = any(event.process in stopped for event in _of(events, Kind.UNCAUGHT))
    verdict = Verdict(
        command_status=status,
        interrupted_by=interrupted_by,
        # Once `--steps` has stopped a rank, launchers and the other ranks may fail for want of it.
        has_failed=status != 0 and (has_crashed_stopping or not stopped),
        reached_step_limit=bool(stopped),
        steps=max((event.data["count"] for event in _of(events, Kind.STEP)), default=0),
        problems=list(dict.fromkeys(map(_problem, _of(events, Kind.PROBLEM)))),
    )
    ranks.catch_up()
    hangs = ranks.faults(trust_exits=interrupted_by is None or status is None)
    findings = [Finding.from_record(event.data["finding"]) for event in _of(events, Kind.FINDING)]
    ran_its_course = not verdict.problems and interrupted_by is None and not hangs
    errors = fatal_errors(events) if verdict.has_failed else []
    if ran_its_course and not errors:
        errors = unsurvived_errors(events) if verdict.has_failed else swallowed_errors(events)
    if (verdict.has_failed or interrupted_by) and not errors and not hangs:
        findings += ranks.unfinished()
    verdict.findings = merge_and_order([*findings, *errors, *hangs, *([] if errors else ranks.drifts())])
    if ran_its_course and not _of(events, Kind.TORCH_IMPORTED):
        verdict.problems = list(_why_no_torch(events))
    elif ran_its_course and not verdict.has_failed:
        verdict.problems = ranks.missing_ranks()
    return verdict


def _ending(events: Sequence[Event], supervisor: str | None) -> tuple[int | None, int | None]:
    """The command's status and the signal that interrupted it: one supervisor's, or the worst of all."""
    ended = {event.process: event.data for event in _of(events, Kind.COMMAND_ENDED)}
    names = [supervisor] if supervisor else [*(event.process for event in _of(events, Kind.COMMAND_STARTED)), *ended]
    if not names or any(name not in ended for name in names):  # torchsan itself was killed, or is still running.
        return None, signal.SIGTERM
    worst = max(
        (ended[name] for name in names), key=lambda end: (end["interrupted_by"] is not None, end["status"] != 0)
    )
    return worst["status"], worst["interrupted_by"]


def _of(events: Sequence[Event], kind: Kind) -> list[Event]:
    return [event for event in events if event.kind == kind]


def _problem(event: Event) -> Problem:
    return parse(Problem, event.data)


def _why_no_torch(events: Sequence[Event]) -> Iterator[Problem]:
    crashes = _of(events, Kind.UNCAUGHT)
    pythons = {event.process: event.data["executable"] for event in _of(events, Kind.PYTHON_STARTED)}
    for crash in crashes:
        if TORCH_MISSING in crash.data["error"]:
            python = pythons.get(crash.process, "python")
            yield Problem(
                Outcome.NOTHING_OBSERVED, f"torch is not installed for {python}", f"{python} -m pip install torch"
            )
            return
    if not crashes:  # A script that crashes before its imports, as on a syntax error, has simply failed.
        command: list[str] = next((event.data["command"] for event in _of(events, Kind.COMMAND_STARTED)), [])
        yield nothing_observed(command, python_started=bool(pythons))


def _files(run: RunDirectory, events: Sequence[Event]) -> Iterator[FileChange]:
    scratch = tuple(os.path.join(os.path.realpath(tempfile.gettempdir()), prefix) for prefix in TORCH_SCRATCH)
    for event in _of(events, Kind.FILE):
        path, kept = event.data["path"], event.data["kept"]
        exists = os.path.isfile(path) or os.path.islink(path)
        if not path.startswith(scratch) and (exists or (kept and not event.data.get("is_scratch"))):
            yield FileChange(path, exists, run.original_of(path) if kept else None)
