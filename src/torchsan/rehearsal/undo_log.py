"""What a rehearsal has changed, and what was there before. On disk, so that it outlives a kill."""

import contextlib
import itertools
import json
import os
import socket
import stat
import time
from dataclasses import asdict, dataclass
from typing import Any, Self

import psutil

from torchsan.runlog import RunDirectory
from torchsan.stored.files import create_private, raise_flag
from torchsan.stored.typed_json import parse

ABSENT, FOLDER = "", "folder"
SILENT_SECONDS = 60
"""After this long without a sign of life, a rehearsal on another machine counts as dead."""


def status_of(path: str) -> os.stat_result | None:
    """Return the file's status, or None if it is gone, or a folder on the way has become a symbolic link."""
    try:
        return os.lstat(path) if os.path.realpath(folder := os.path.dirname(path)) == folder else None
    except OSError:
        return None


def stamp_of(path: str) -> str:
    """A text that changes when the file is written or replaced."""
    return stamp_from(status_of(path))


def stamp_from(status: os.stat_result | None) -> str:
    if status is None:
        return ABSENT
    return FOLDER if stat.S_ISDIR(status.st_mode) else f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def is_same_file(path: str, status: os.stat_result) -> bool:
    return (other := status_of(path)) is not None and os.path.samestat(other, status)


def this_host() -> str:
    """Return a name that is equal wherever process ids mean the same. Containers may share a host's name."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"


def is_running(host: str, pid: int, since: float) -> bool | None:
    """Whether the process that had this id at that time still runs. None if it is on another machine."""
    if host != this_host():
        return None
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < since + 1
    except psutil.Error:
        return False


@dataclass(frozen=True)
class Attributes:
    mode: int
    owner: int
    group: int
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_mode, status.st_uid, status.st_gid, status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass
class Entry:
    path: str
    before: Attributes | None
    """None for a path that the rehearsal has created."""
    stamp: str | None = None
    """The file as the rehearsal left it, so that another process's later change is known. None while it may change."""
    may_stay: bool = False
    """It is new, and from before the training."""
    prepared: str | None = None
    """Its stamp when the training began."""
    earlier_copy: str | None = None
    """What was there before another process wrote the version that counts as the original now."""
    tail: int | None = None
    """For a file that the rehearsal appends to: a checksum of its last bytes, taken with the stamp."""
    is_done: bool = False

    @property
    def was_folder(self) -> bool:
        return self.before is not None and stat.S_ISDIR(self.before.mode)


@dataclass(frozen=True)
class FolderTime:
    """When a folder was last modified, before the rehearsal changed anything in it."""

    folder: str
    modified: int


@dataclass(frozen=True)
class Owner:
    node: str
    host: str
    pid: int
    started: float
    working_directory: str
    keeps_files: bool
    inode: int
    """The log's own. A copy, as from someone else, does not describe this machine's files."""


class UndoLog:
    """A file of records: the `Owner`, then each a `FolderTime`, or an `Entry` that replaces any earlier one."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = os.path.join(folder, "undo.jsonl")
        self.owner: Owner | None = None
        self.entries: dict[str, Entry] = {}
        self.folder_times: dict[str, int] = {}
        self.failure: OSError | None = None
        """Why the log on disk is incomplete. The one in memory is whole."""
        self._closed_flag = os.path.join(folder, "closed")
        self._offset = 0

    @classmethod
    def create(cls, run: RunDirectory, *, keeps_files: bool) -> Self:
        """Create a log in a new numbered folder, since several nodes or attempts may share the run directory."""
        for number in itertools.count(1):
            log = cls(os.path.join(run.files, str(number)))
            try:
                os.mkdir(log.folder, 0o700)
                os.close(create_private(log.path))
                inode = os.stat(log.path).st_ino
            except FileExistsError:
                continue
            except OSError as error:
                log.failure, inode = error, 0
            break
        log.owner = Owner(run.node, this_host(), os.getpid(), time.time(), os.getcwd(), keeps_files, inode)
        log._append(asdict(log.owner))
        return log

    def read_new(self) -> Self:
        """Read the lines that were added since the last call. Raises OSError, TypeError or ValueError."""
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                record = json.loads(line)
                if self.owner is None:
                    self.owner = parse(Owner, record)
                elif "folder" in record:
                    self.folder_times[record["folder"]] = parse(FolderTime, record).modified
                else:
                    self._hold(parse(Entry, record))
                self._offset += len(line)
        return self

    def save(self, entry: Entry) -> None:
        self._hold(entry)
        self._append({**vars(entry), "before": entry.before and vars(entry.before)})

    def note_folder(self, folder: str) -> None:
        if folder not in self.folder_times and (status := status_of(folder)):
            self.folder_times[folder] = status.st_mtime_ns
            self._append(vars(FolderTime(folder, status.st_mtime_ns)))

    def close(self) -> None:
        """Say that the rehearsal is over, although its process lives on."""
        raise_flag(self._closed_flag)

    def show_life(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def is_live(self) -> bool:
        assert self.owner is not None
        if os.path.exists(self._closed_flag):
            return False
        running = is_running(self.owner.host, self.owner.pid, self.owner.started)
        return time.time() - os.path.getmtime(self.path) < SILENT_SECONDS if running is None else running

    def original_of(self, path: str) -> str:
        return os.path.join(self.folder, "originals", path.lstrip(os.sep))

    def written_copy_of(self, path: str) -> str:
        return os.path.join(self.folder, "written", path.lstrip(os.sep))

    def _hold(self, entry: Entry) -> None:
        if entry.is_done:
            self.entries.pop(entry.path, None)
        else:
            self.entries[entry.path] = entry

    def _append(self, record: dict[str, Any]) -> None:
        if self.failure is None:
            try:
                with open(create_private(self.path, os.O_APPEND), "w", encoding="ascii") as file:
                    file.write(json.dumps(record) + "\n")
            except OSError as error:
                self.failure = error
