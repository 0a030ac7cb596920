"""Tell when the rehearsal has finished changing a file. A change after that moment is another process's."""

import contextlib
import math
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import psutil

from torchsan.rehearsal.calls import Calls, SystemCall
from torchsan.rehearsal.changes import Action, Change
from torchsan.rehearsal.undo_log import stamp_of, status_of

BUSY_SHARE, BUSY_SECONDS = 0.1, 1.0
"""Looking for open files takes at most this share of the time, and this much at a stretch."""
OTHERS_SECONDS = 1.0
"""For so long, one look at all processes serves."""
SHARED_MAPPING = re.compile(rb" .w.s \S+ \S+ (\d+)")


@dataclass
class _File:
    calls: dict[int, SystemCall] = field(default_factory=dict)
    """By thread."""
    stamp: str | None = None
    """From before the only call, if that takes effect all at once."""
    holder: int = 0
    """The process that most likely has it open."""
    may_be_mapped: bool = False


class InProgress:
    def __init__(self, processes: Callable[[], Iterable[psutil.Process]]) -> None:
        """`processes` returns the rehearsal's processes."""
        self.files: dict[str, _File] = {}
        self.calls = Calls()
        self.latest_change = 0.0
        self._processes = processes
        self._next_look = 0.0
        self._of_others: set[str] = set()
        self._others_seen = -math.inf

    def add(self, path: str, change: Change) -> None:
        self.latest_change = time.monotonic()
        file = self.files.setdefault(path, _File())
        file.calls = {thread: call for thread, call in file.calls.items() if not call.is_over}
        file.stamp = stamp_of(path) if change.action != Action.WRITE and not file.calls else None
        file.calls[change.thread], file.holder = self.calls.latest[change.thread], change.thread
        file.may_be_mapped |= bool(change.flags & os.O_RDWR) or change.action == Action.RENAME

    def take_finished(self, *, is_urgent: bool = False) -> list[str]:
        """The paths that no call is under way for, and that no process of the rehearsal can still write to."""
        began = time.monotonic()
        if not self.files or (began < self._next_look and not is_urgent):
            return []
        self.calls.look()
        finished = self._closed([path for path, file in self.files.items() if _is_called(path, file)])
        for path in finished:
            del self.files[path]
        earliest = max(self._next_look, began - BUSY_SECONDS / BUSY_SHARE)
        self._next_look = earliest + (time.monotonic() - began) / BUSY_SHARE
        return finished

    def is_written_by_others(self, path: str) -> bool:
        """Whether a process on this machine, and outside the rehearsal, has the file open for writing."""
        if time.monotonic() - self._others_seen > OTHERS_SECONDS:
            others = set(psutil.pids()) - {os.getpid(), *(process.pid for process in self._processes())}
            self._of_others = {file for pid in others for file in _open_files(pid, for_writing=True)}
            self._others_seen = time.monotonic()
        return path in self._of_others

    def _closed(self, paths: list[str]) -> list[str]:
        """Find the closed files. Likely holders go first: by their close, any child that shares the file exists."""
        statuses = {path: status_of(path) for path in paths}
        unsure = {path: status.st_ino for path, status in statuses.items() if status and not os.path.isdir(path)}
        held = set()
        for pids in lambda: {self.files[path].holder for path in unsure}, lambda: [p.pid for p in self._processes()]:
            for pid in pids() if unsure else ():
                inodes = _writable_inodes(pid, any(self.files[path].may_be_mapped for path in unsure))
                for path in [path for path, inode in unsure.items() if inode in inodes]:
                    self.files[path].holder = pid
                    held.add(path)
                    del unsure[path]
        return [path for path in paths if path not in held]


def has_open(pid: int, path: str) -> bool:
    return path in _open_files(pid, for_writing=False)


def _open_files(pid: int, *, for_writing: bool) -> list[str]:
    try:
        files = psutil.Process(pid).open_files()
    except (psutil.Error, OSError):
        return []
    return [file.path for file in files if not for_writing or getattr(file, "mode", "unknown") != "r"]


def _is_called(path: str, file: _File) -> bool:
    return all(call.is_over for call in file.calls.values()) or file.stamp not in (None, stamp_of(path))


def _writable_inodes(pid: int, with_mappings: bool) -> set[int]:
    if sys.platform != "linux":
        return {status.st_ino for status in map(status_of, _open_files(pid, for_writing=True)) if status}
    inodes = set()
    with contextlib.suppress(OSError):  # By descriptor, since a file's name may have been removed or be changing.
        for descriptor in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    inodes.add(descriptor.stat().st_ino)
    if with_mappings:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            inodes.update(map(int, SHARED_MAPPING.findall(maps.read())))
    return inodes
