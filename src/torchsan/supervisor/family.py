"""The processes of the command."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

import psutil

from torchsan.events import EventWriter, Kind
from torchsan.findings import Problem
from torchsan.supervisor.unobserved import unobserved_torch

LEAST_CENSUS_SECONDS, MOST_CENSUS_SECONDS, CENSUS_SHARE = 0.3, 5, 0.05
"""A census reads all of /proc, so it is taken less often as the command ages."""
TERMINATE_GRACE_SECONDS = 1
POLL_SECONDS = 0.05
PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def adopting_orphans() -> Iterator[set[int]]:
    """On Linux, a descendant whose parent dies becomes our child. Yields the children that we had before."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield {child.pid for child in psutil.Process().children()}
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class Family:
    """The command and its descendants, remembered so that orphans can be found where we cannot adopt them."""

    def __init__(self, pid: int, log: EventWriter, outsiders: Callable[[], set[int]]) -> None:
        """`outsiders` gives those children of ours that are not the command's."""
        self._pid = pid
        self._members = {psutil.Process(pid)}
        self._outsiders = outsiders
        self._log = log
        self._reported: set[Problem] = set()
        self._began, self._next_census = time.monotonic(), 0.0

    def count(self) -> None:
        if (now := time.monotonic()) < self._next_census:
            return
        self._next_census = now + min(
            max((now - self._began) * CENSUS_SHARE, LEAST_CENSUS_SECONDS), MOST_CENSUS_SECONDS
        )
        for problem in set(filter(None, map(unobserved_torch, self._living()))) - self._reported:
            self._reported.add(problem)
            self._log.write(Kind.PROBLEM, **asdict(problem))

    def end(self) -> None:
        for stop in psutil.Process.terminate, psutil.Process.kill:
            for member in self._living():
                with contextlib.suppress(psutil.Error):
                    stop(member)
            self.wait(TERMINATE_GRACE_SECONDS)

    def ask_to_end(self, *, spare_group: bool) -> None:
        """Send one SIGTERM to each orphan, which may take its time to save. Its descendants are its own business."""
        living = self._living()
        pids = {member.pid for member in living}
        for member in living:
            with contextlib.suppress(psutil.Error, OSError):
                if member.ppid() not in pids and not (spare_group and os.getpgid(member.pid) == os.getpgrp()):
                    member.terminate()

    def wait(self, seconds: float, is_interrupted: Callable[[], bool] = bool) -> None:
        deadline = time.monotonic() + seconds
        while self._living() and time.monotonic() < deadline and not is_interrupted():
            time.sleep(POLL_SECONDS)

    def _living(self) -> set[psutil.Process]:
        outsiders = self._outsiders()
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process not in self._members and outsiders.isdisjoint([process.pid, *_ancestors(process)]):
                    self._members.add(process)
        dead = {member for member in self._members if not _is_alive(member)}
        for member in dead:
            if member.pid != self._pid and member.is_running():  # An adopted zombie is ours to reap.
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(member.pid, os.WNOHANG)
        self._members -= dead
        return self._members


def _ancestors(process: psutil.Process) -> list[int]:
    return [parent.pid for parent in process.parents()]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
