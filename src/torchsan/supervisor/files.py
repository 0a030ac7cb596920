"""The files that a rehearsal wrote or deleted."""

import filecmp
import os
import tempfile
from collections.abc import Iterator, Sequence

from torchsan.events import Event, EventReader, EventWriter, Kind, RunDirectory
from torchsan.findings import FileChange

TORCH_SCRATCH = ("torchelastic_", "torchinductor_", "pymp-", "pytorch-errorfile-")
CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")


def log_fate_of_files(run: RunDirectory, log: EventWriter) -> None:
    """As the command ends, so that a later reader need not look outside the run directory."""
    caches = _caches()
    for file in (event.data for event in EventReader(run).read_new() if event.kind == Kind.FILE):
        path = file["path"]
        if _has_lost_nothing(run, path) if file["kept"] else path.startswith(caches):
            log.write(Kind.FILE_UNLISTED, path=path)
        elif not (os.path.isfile(path) or os.path.islink(path)):
            log.write(Kind.FILE_GONE, path=path)


def _caches() -> tuple[str, ...]:
    """Where libraries put what they download or compile, unless the run itself takes place there."""
    folders = filter(None, [os.path.expanduser("~/.cache"), *map(os.environ.get, CACHE_VARIABLES)])
    here = os.path.join(os.path.realpath(os.environ.get("PWD", os.sep)), "")
    return tuple(
        cache for folder in folders if not here.startswith(cache := os.path.join(os.path.realpath(folder), ""))
    )


def _has_lost_nothing(run: RunDirectory, path: str) -> bool:
    """Such as a lock file, or a file that was written again as it was."""
    original = run.original_of(path)
    try:
        is_same = os.path.isfile(path) and filecmp.cmp(original, path, shallow=False)
        return not os.path.islink(original) and (
            is_same or (path.startswith(_caches()) and not os.path.getsize(original))
        )
    except OSError:
        return False


def file_changes(run: RunDirectory, events: Sequence[Event]) -> Iterator[FileChange]:
    scratch = tuple(os.path.join(os.path.realpath(_temporary_folder()), prefix) for prefix in TORCH_SCRATCH)
    gone = {event.data["path"] for event in events if event.kind == Kind.FILE_GONE}
    unlisted = {event.data["path"] for event in events if event.kind == Kind.FILE_UNLISTED}
    for file in (event.data for event in events if event.kind == Kind.FILE):
        path, kept = file["path"], file["kept"]
        if os.pardir in path.split(os.sep):
            raise ValueError(f"the path {path!r} leads out of the run directory")
        if path in unlisted or path.startswith(scratch):
            continue
        if path not in gone or (kept and not file.get("is_scratch")):
            yield FileChange(path, path not in gone, run.original_of(path) if kept else None)


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:  # No folder can be written to.
        return "/tmp"
