"""Places for new runs, and the end and the pruning of earlier ones."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from torchsan.events import Event, EventReader, Kind, RunDirectory, UnreadableRun
from torchsan.events.layout import new_node, state_folder
from torchsan.rehearsal.listing import file_changes
from torchsan.rehearsal.registry import Registry
from torchsan.rehearsal.undo_log import is_running

RUNS_KEPT = 20
ABANDONED_SECONDS = 30 * 24 * 3600
AUTOMATIC_NAME = re.compile(r"(torchsan-)?\d{8}-\d{6}-\w{8}")


def automatic_run_directory(parent: os.PathLike[str] | None = None) -> RunDirectory:
    """Created in the first place that takes it. If none does, the result names a directory that does not exist."""
    parents = [*([os.fspath(parent)] if parent else []), os.path.join(state_folder(), "runs")]
    stamp = time.strftime("%Y%m%d-%H%M%S-")
    for folder in parents:
        with contextlib.suppress(OSError):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            return _create_in(folder, stamp)
    with contextlib.suppress(OSError):
        return _create_in(tempfile.gettempdir(), f"torchsan-{stamp}")
    return RunDirectory(os.path.join(parents[0], stamp + os.urandom(4).hex()), new_node())


def _is_over(run: RunDirectory) -> bool:
    """Whether every supervisor that has used the directory is done with it, or is known to be dead."""
    events = EventReader(run).read_new()
    starts = [event for event in events if event.kind == Kind.COMMAND_STARTED]
    ended = {event.process for event in events if event.kind == Kind.COMMAND_ENDED}
    return bool(starts) and all(start.process in ended or _has_died(start) for start in starts)


def _has_died(start: Event) -> bool:
    pid = start.process.partition("-")[0]
    return pid.isdecimal() and is_running(start.data.get("host", ""), int(pid), start.time) is False


def _create_in(parent: str, prefix: str) -> RunDirectory:
    _prune(parent)
    run = RunDirectory(tempfile.mkdtemp(prefix=prefix, dir=parent), new_node())
    try:
        run.create()
    except OSError:
        shutil.rmtree(run.path)
        raise
    return run


def _prune(parent: str) -> None:
    started: dict[RunDirectory, float] = {}
    for entry in os.scandir(parent):
        with contextlib.suppress(OSError, UnreadableRun):
            if AUTOMATIC_NAME.fullmatch(entry.name) and not entry.is_symlink() and entry.stat().st_uid == os.getuid():
                run = RunDirectory(entry.path)
                started[run] = run.started()
    to_undo = {os.path.dirname(log.folder) for log in Registry().logs()}
    for run in sorted(started, key=started.__getitem__, reverse=True)[RUNS_KEPT - 1 :]:
        with contextlib.suppress(Exception):  # Whatever is wrong with an old run must not stop a new one.
            if (_is_over(run) or _is_abandoned(run)) and run.files not in to_undo:
                _remove(run)


def _is_abandoned(run: RunDirectory) -> bool:
    """Its supervisor was killed on another machine."""
    return all(time.time() - entry.stat().st_mtime > ABANDONED_SECONDS for entry in os.scandir(run.events))


def _remove(run: RunDirectory) -> None:
    """The user's overwritten files stay, and so does whatever else has been put there."""
    reader = EventReader(run)
    has_originals = any(change.original for change in file_changes(run, reader.read_new()))
    may_have_originals = has_originals or reader.damaged or not run.is_complete
    os.remove(run.manifest)
    for name in os.listdir(run.path):
        if name in ("events", "ranks", "touched") or (name == "originals" and not may_have_originals):
            shutil.rmtree(os.path.join(run.path, name))
    for folder in Path(run.files).glob("*"):
        shutil.rmtree(folder / "written" if (folder / "originals").exists() else folder, ignore_errors=True)
    for part in run.files, run.originals, run.path:
        with contextlib.suppress(OSError):
            os.rmdir(part)
