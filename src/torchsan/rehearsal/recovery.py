"""Undo the files of a rehearsal that is over: one that was killed, or that kept them."""

import contextlib
import fcntl
import os
import shutil
import stat
import sys
import time

import psutil

from torchsan.config import OPTIONS_VARIABLE
from torchsan.findings import FileChange
from torchsan.rehearsal.listing import log_changes
from torchsan.rehearsal.registry import Registry
from torchsan.rehearsal.scope import is_within
from torchsan.rehearsal.service import socket_folder
from torchsan.rehearsal.undo import undo
from torchsan.rehearsal.undo_log import Entry, UndoLog, stamp_of, status_of, this_host
from torchsan.runlog import EventWriter, RunDirectory
from torchsan.stored.files import Unreadable, names_in

LAST_WRITE_SECONDS = 3
"""How long after its last sign of life a killed rehearsal may still have written to a file that it had open."""
KILL_SECONDS = 10
SOMEONE_ELSES = "?"
"""A stamp that no file has."""


class CannotRestore(Exception):
    """A rehearsal's files cannot be put back. The message says why."""


def restore(run: RunDirectory, *, with_prepared: bool = False) -> list[FileChange]:
    """Undo each rehearsal in the directory, the latest first."""
    run.started()
    numbers = sorted((int(name) for name in names_in(run.files) if name.isdecimal()), reverse=True)
    if not numbers and os.path.isdir(run.originals) and os.listdir(run.originals):
        raise CannotRestore(f"{run.path} has no undo log; copy the files back from {run.originals}")
    logs = [_opened(os.path.join(run.files, str(number))) for number in numbers]
    if any(log.owner and log.is_live() for log in logs):
        raise CannotRestore(f"the rehearsal in {run.path} is still running")
    return [change for log in logs for change in _recover(log, with_prepared)]


def restore_killed_rehearsals() -> dict[str, list[FileChange]]:
    """Undo those that were killed in or around the working directory. Returns the changes by run directory."""
    here, restored = os.getcwd(), {}
    for log in Registry().logs():
        assert log.owner is not None
        there = log.owner.working_directory
        with contextlib.suppress(OSError, CannotRestore):
            if (is_within(here, there) or is_within(there, here)) and not log.is_live():
                restored[_run_of(log).path] = _recover(_opened(log.folder))
    return {run_dir: changes for run_dir, changes in restored.items() if changes}


def _opened(folder: str) -> UndoLog:
    log = UndoLog(folder)
    try:
        status = os.lstat(log.path)
        owner = log.read_new().owner
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise CannotRestore(f"cannot read {log.path}: {error}") from error
    if owner and (owner.inode != status.st_ino or status.st_uid != os.geteuid()):
        raise CannotRestore(f"{log.path} is a copy or someone else's, so it does not describe your files")
    return log


def _recover(log: UndoLog, with_prepared: bool = False) -> list[FileChange]:
    if log.owner is None:  # The rehearsal was killed before the command began.
        return []
    with open(log.path, "rb+") as lock:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.flock(lock, fcntl.LOCK_EX)  # The watchdog may be at it.
        last_write = os.path.getmtime(log.path) + LAST_WRITE_SECONDS
        if _end_orphans(log):
            last_write = time.time() + LAST_WRITE_SECONDS
        lock.truncate(lock.read().rfind(b"\n") + 1)
        for entry in [entry for entry in log.read_new().entries.values() if entry.stamp is None]:
            log.save(_stamped(entry, last_write))
        changes = undo(log, with_prepared=with_prepared)
        log_changes(changes, _run_of(log), EventWriter(_run_of(log)))
        Registry().remove(log)
    return changes


def _stamped(entry: Entry, last_write: float) -> Entry:
    """Stamp a file that was being changed at the kill: as someone else's, if it has been written since."""
    status = status_of(entry.path)
    is_later = status and status.st_ctime > last_write and not stat.S_ISDIR(status.st_mode)
    entry.stamp = SOMEONE_ELSES if is_later else stamp_of(entry.path)
    return entry


def _end_orphans(log: UndoLog) -> bool:
    """Kill what is left of the command, known by its node's name in its environment, and remove its socket."""
    assert log.owner is not None
    deadline, found_any = time.monotonic() + KILL_SECONDS, False
    while log.owner.host == this_host() and time.monotonic() < deadline:
        orphans = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if f'"{log.owner.node}"' in process.environ().get(OPTIONS_VARIABLE, ""):
                    orphans += [process, *process.children(recursive=True)]
        for orphan in orphans:
            with contextlib.suppress(psutil.Error):
                orphan.kill()
        if not orphans:
            break
        found_any = True
        time.sleep(0.05)
    with contextlib.suppress(OSError):
        shutil.rmtree(socket_folder(os.path.basename(log.owner.node)))
    return found_any


def _run_of(log: UndoLog) -> RunDirectory:
    assert log.owner is not None
    return RunDirectory(os.path.dirname(os.path.dirname(log.folder)), log.owner.node)


if __name__ == "__main__":  # The watchdog.
    with contextlib.suppress(CannotRestore, Unreadable):
        killed = _opened(sys.argv[1])
        if killed.owner and killed.owner.keeps_files:
            _end_orphans(killed)
        else:
            _recover(killed)
