"""Follow each announced call until it has been made. We hear of its beginning only, and must infer its end."""

import os
import time
from dataclasses import dataclass

from torchsan.rehearsal.changes import Action, Change

CALL_SECONDS = 3.0
"""A call is taken to be over by then, if there is no earlier sign."""
LOOKUP_NANOSECONDS = 1_000_000
"""A thread that has computed for so long has at least found its file."""
POLL_SECONDS = 0.0001


@dataclass
class SystemCall:
    thread: int
    paths: set[str]
    redirects: bool
    """Whether it changes what other paths lead to, as renaming a folder does."""
    released: float = float("inf")
    reads_and_writes: list[bytes] | None = None
    """The thread's counters at its release. Once they have moved, the call is over."""
    has_found_file: bool = False
    is_over: bool = False


class Calls:
    def __init__(self) -> None:
        self.latest: dict[int, SystemCall] = {}
        """By thread, while it may be under way."""

    def begin(self, change: Change, path: str, target: str) -> None:
        self.latest[change.thread] = SystemCall(change.thread, {path, target} - {""}, _redirects(change, path, target))

    def release(self, thread: int) -> None:
        if call := self.latest.get(thread):
            call.released, call.reads_and_writes = time.monotonic(), _reads_and_writes(thread)

    def end(self, thread: int) -> None:
        if call := self.latest.pop(thread, None):
            call.is_over = True

    def look(self) -> None:
        for call in list(self.latest.values()):
            if _is_over(call):
                self.end(call.thread)

    def wait_for_conflicts(self, change: Change, path: str, target: str) -> bool:
        """Let other threads' calls go first where they bear on this one. Returns whether there were any.

        Otherwise one rank's rename could put a file of the user's under another's write, after we had looked.
        """
        others = [call for call in self.latest.values() if not call.has_found_file]
        redirects = bool(others) and _redirects(change, path, target)
        conflicts = [call for call in others if redirects or call.redirects or call.paths & {path, target}]
        for call in conflicts:
            began = _nanoseconds(call.thread)
            while _is_busy(call.thread) and _nanoseconds(call.thread) - began < LOOKUP_NANOSECONDS:
                if _is_over(call):
                    break
                time.sleep(POLL_SECONDS)
            call.has_found_file = True
        return bool(conflicts)


def _redirects(change: Change, path: str, target: str) -> bool:
    if change.action == Action.CREATE:
        return not os.path.lexists(path)
    if change.action == Action.REMOVE:
        return os.path.islink(path) or os.path.isdir(path)
    return bool(target) and any(os.path.islink(name) or os.path.isdir(name) for name in (path, target))


def _is_over(call: SystemCall) -> bool:
    return time.monotonic() - call.released > CALL_SECONDS or _reads_and_writes(call.thread) != call.reads_and_writes


def _reads_and_writes(thread: int) -> list[bytes] | None:
    return [line for line in _read(thread, "io").splitlines() if line.startswith(b"sysc")] or None


def _is_busy(thread: int) -> bool:
    """Whether the thread is running, or waiting for a disk. One that sleeps otherwise is past the call."""
    return _read(thread, "stat").rpartition(b") ")[2][:1] in (b"R", b"D")


def _nanoseconds(thread: int) -> int:
    return int(_read(thread, "schedstat").partition(b" ")[0] or 0)


def _read(thread: int, name: str) -> bytes:
    """Read a thread's file in /proc. It is empty once the thread has ended, and on systems other than Linux."""
    try:
        with open(f"/proc/{thread}/task/{thread}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""
