"""The files that a rehearsal wrote or deleted."""

import os
import tempfile
from collections.abc import Iterator, Sequence

from torchsan.events import Event, EventReader, EventWriter, Kind, RunDirectory
from torchsan.findings import FileChange

TORCH_SCRATCH = ("torchelastic_", "torchinductor_", "pymp-", "pytorch-errorfile-")


def log_files_gone(run: RunDirectory, log: EventWriter) -> None:
    """As the command ends, so that a later reader need not look outside the run directory."""
    for event in EventReader(run).read_new():
        path = event.data["path"] if event.kind == Kind.FILE else None
        if path and not (os.path.isfile(path) or os.path.islink(path)):
            log.write(Kind.FILE_GONE, path=path)


def file_changes(run: RunDirectory, events: Sequence[Event]) -> Iterator[FileChange]:
    scratch = tuple(os.path.join(os.path.realpath(_temporary_folder()), prefix) for prefix in TORCH_SCRATCH)
    gone = {event.data["path"] for event in events if event.kind == Kind.FILE_GONE}
    for file in (event.data for event in events if event.kind == Kind.FILE):
        path, kept = file["path"], file["kept"]
        if os.pardir in path.split(os.sep):
            raise ValueError(f"the path {path!r} leads out of the run directory")
        if not path.startswith(scratch) and (path not in gone or (kept and not file.get("is_scratch"))):
            yield FileChange(path, path not in gone, run.original_of(path) if kept else None)


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:  # No folder can be written to.
        return "/tmp"
