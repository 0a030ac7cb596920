"""Create run directories, and prune old ones."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from torchsan.config.errors import UsageError
from torchsan.config.user_options import Options
from torchsan.rehearsal.listing import file_changes
from torchsan.rehearsal.registry import Registry
from torchsan.rehearsal.undo_log import is_running
from torchsan.runlog import Event, EventReader, EventWriter, Kind, RunDirectory, of_kind
from torchsan.runlog.layout import new_node, state_folder
from torchsan.stored.files import Unreadable

RUNS_KEPT = 20
ABANDONED_SECONDS = 30 * 24 * 3600
AUTOMATIC_NAME = re.compile(r"(torchsan-)?\d{8}-\d{6}-\w{8}")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def new_run_directory(options: Options) -> RunDirectory:
    if options.run_dir is None:
        return automatic_run_directory(options.runs_dir)
    run = RunDirectory(options.run_dir, new_node())
    unusable = f"cannot use {run.path} as the run directory"
    try:
        run.create()
    except Unreadable as error:
        raise UsageError(f"{unusable}: it already holds `run.json`") from error
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise UsageError(f"{unusable}: {error.strerror or error}") from error
        # A job that has waited for its turn in a queue should not lose it to us.
        run = automatic_run_directory()
        message = f"{unusable} ({error.strerror}), so this run's is {run.path}"
        EventWriter(run).write(Kind.PROBLEM, outcome="internal-error", message=message, fix="choose another --run-dir")
    return run


def automatic_run_directory(parent: os.PathLike[str] | None = None) -> RunDirectory:
    """Create a directory in the first place that takes it. If none does, name one that does not exist."""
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
    starts = of_kind(events, Kind.COMMAND_STARTED)
    ended = {event.process for event in of_kind(events, Kind.COMMAND_ENDED)}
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
        with contextlib.suppress(OSError, Unreadable):
            if AUTOMATIC_NAME.fullmatch(entry.name) and not entry.is_symlink() and entry.stat().st_uid == os.getuid():
                run = RunDirectory(entry.path)
                started[run] = run.started()
    to_undo = {os.path.dirname(log.folder) for log in Registry().logs()}
    for run in sorted(started, key=started.__getitem__, reverse=True)[RUNS_KEPT - 1 :]:
        with contextlib.suppress(Exception):  # Whatever is wrong with an old run must not stop a new one.
            if (_is_over(run) or _is_abandoned(run)) and run.files not in to_undo:
                _remove(run)


def _is_abandoned(run: RunDirectory) -> bool:
    """Whether the logs are so old that their supervisor must have been killed on another machine."""
    return all(time.time() - entry.stat().st_mtime > ABANDONED_SECONDS for entry in os.scandir(run.events))


def _remove(run: RunDirectory) -> None:
    """Remove a run, except the user's overwritten files and whatever else has been put there."""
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
