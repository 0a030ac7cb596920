"""From a run directory to a verdict. It needs nothing else, so it can be redone later."""

import os
import signal
import tempfile
from collections.abc import Iterator, Sequence

from torchsan.events import Event, EventReader, Kind, RunDirectory, UnreadableRun
from torchsan.findings import FileChange, Finding, Label, Outcome, Problem, Verdict, merge_and_order
from torchsan.supervisor.raised import fatal_errors, swallowed_errors, unsurvived_errors
from torchsan.supervisor.unobserved import nothing_observed

TORCH_MISSING = "No module named 'torch'"
TORCH_SCRATCH = ("torchelastic_", "torchinductor_", "pymp-", "pytorch-errorfile-")


def judge(run: RunDirectory) -> Verdict:
    run.started()
    try:
        return _verdict(run, EventReader(run).read_new())
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableRun(f"{run.path} holds an event that this torchsan cannot read ({error!r})") from error


def _verdict(run: RunDirectory, events: Sequence[Event]) -> Verdict:
    # With no such event, torchsan itself was killed.
    ending = next((e.data for e in _of(events, Kind.COMMAND_ENDED)), {"status": None, "interrupted_by": signal.SIGTERM})
    stopped = bool(_of(events, Kind.STEP_LIMIT))
    verdict = Verdict(
        command_status=ending["status"],
        interrupted_by=ending["interrupted_by"],
        # Once `--steps` has stopped a rank, launchers and the other ranks may fail for want of it.
        has_failed=ending["status"] != 0 and not stopped,
        reached_step_limit=stopped,
        steps=max((event.data["count"] for event in _of(events, Kind.STEP)), default=0),
        problems=list(dict.fromkeys(map(_problem, _of(events, Kind.PROBLEM)))),
        files=list(_files(run, events)),
        run_dir=run.path,
    )
    findings = [Finding.from_record(event.data["finding"]) for event in _of(events, Kind.FINDING)]
    ran_its_course = not verdict.problems and verdict.interrupted_by is None
    errors = fatal_errors(events) if verdict.has_failed else []
    if ran_its_course and not errors:
        errors = unsurvived_errors(events) if verdict.has_failed else swallowed_errors(events)
    verdict.findings = merge_and_order(findings + errors)
    if ran_its_course and not _of(events, Kind.TORCH_IMPORTED):
        verdict.problems = list(_why_no_torch(events))
    return verdict


def _of(events: Sequence[Event], kind: Kind) -> list[Event]:
    return [event for event in events if event.kind == kind]


def _problem(event: Event) -> Problem:
    data = event.data
    return Problem(Outcome(data["outcome"]), data["message"], data["fix"], Label.from_record(data.get("where")))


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
        if kept or (exists and not path.startswith(scratch)):
            yield FileChange(path, exists, run.original_of(path) if kept else None)
