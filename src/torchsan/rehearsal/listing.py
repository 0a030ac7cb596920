"""The list of a rehearsal's files in the event log, from which reports are made."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from torchsan.findings import FileChange
from torchsan.rehearsal.scope import TORCH_SCRATCH
from torchsan.runlog import Event, EventWriter, Kind, RunDirectory
from torchsan.stored.typed_json import parse


def log_changes(changes: Iterable[FileChange], run: RunDirectory, log: EventWriter) -> None:
    """Write the changes to the event log. The copies' paths are relative, so that the run directory can be moved."""
    for change in changes:
        original, written = (copy and os.path.relpath(copy, run.path) for copy in (change.original, change.written))
        log.write(Kind.FILE_CHANGE, **asdict(replace(change, original=original, written=written)))


def file_changes(run: RunDirectory, events: Sequence[Event]) -> list[FileChange]:
    """Return the latest logged change of each file."""

    def inside(copy: str | None) -> str | None:
        if copy and (os.path.isabs(copy) or os.pardir in copy.split(os.sep)):
            raise ValueError(f"the path {copy!r} leads out of the run directory")
        return copy and os.path.join(run.path, copy)

    logged = (parse(FileChange, event.data) for event in events if event.kind == Kind.FILE_CHANGE)
    latest = {change.path: change for change in (*_without_undo_log(events), *logged)}
    return [replace(one, original=inside(one.original), written=inside(one.written)) for one in latest.values()]


def _without_undo_log(events: Sequence[Event]) -> Iterator[FileChange]:
    """Read the changes of a run in format 1 that left its files in place, and logged each at its first change."""
    gone = {event.data["path"] for event in events if event.kind == Kind.FILE_GONE}
    unlisted = {event.data["path"] for event in events if event.kind == Kind.FILE_UNLISTED}
    for file in (event.data for event in events if event.kind == Kind.FILE):
        path, kept = file["path"], file["kept"]
        is_listed = path not in unlisted and not any(name.startswith(TORCH_SCRATCH) for name in path.split(os.sep))
        if is_listed and (path not in gone or (kept and not file.get("is_scratch"))):
            verb = "created" if not kept else "deleted" if path in gone else "changed"
            yield FileChange(path, path not in gone, f"originals{path}" if kept else None, verb)
