"""Decide which of the errors that CUDA raised are findings.

A script may try something, catch CUDA's refusal and do without. That is correct code. An error counts if it ended the
command, if the command failed before it trained again, or if the script swallowed it in every step.
"""

from collections import Counter
from collections.abc import Sequence

from torchsan.findings import Finding
from torchsan.findings.records import read_finding
from torchsan.runlog import Event, Kind, of_kind


def fatal_errors(events: Sequence[Event]) -> list[Finding]:
    """The errors that ended a process. Replicas, workers and ranks pass on only the text, so that is matched."""
    endings = {event.process: event.data["error"] for event in of_kind(events, Kind.UNCAUGHT)}
    latest: dict[str, Event] = {}
    for event in of_kind(events, Kind.RAISED):
        texts = [endings[event.process]] if event.process in endings else endings.values()
        if any(event.data["error"] in text for text in texts):
            latest[event.process] = event
    return [_finding(event) for event in sorted(latest.values(), key=lambda event: event.time)]


def unsurvived_errors(events: Sequence[Event]) -> list[Finding]:
    """The caught errors after which a failed command made no step. The latest comes first, as the likeliest reason."""
    steps = (event for event in events if event.kind == Kind.STEP and not event.data.get("at_exit"))
    last_step = {event.process: event.time for event in steps}
    return [
        _finding(event, "this error was caught, and the command then failed")
        for event in reversed(of_kind(events, Kind.RAISED))
        if event.time > last_step.get(event.process, 0)
    ]


def swallowed_errors(events: Sequence[Event]) -> list[Finding]:
    trainers = {event.process for event in of_kind(events, Kind.OPTIMIZER_CREATED)}
    stalled = trainers - {event.process for event in of_kind(events, Kind.STEP)}
    raised = of_kind(events, Kind.RAISED)
    in_training = [event for event in raised if event.process in stalled and event.data["grad_enabled"]]
    repeats = Counter((event.process, _finding(event).identity) for event in in_training)
    return [
        _finding(event, "the script caught this error, and never completed an optimizer step")
        for event in in_training
        if event.data["in_training"] or repeats[event.process, _finding(event).identity] > 1
    ]


def _finding(event: Event, *notes: str) -> Finding:
    finding = read_finding(event.data["finding"])
    finding.notes = [*finding.notes, *notes]
    return finding
