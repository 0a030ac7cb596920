"""The processes of the command."""

import contextlib
import time
from dataclasses import asdict

import psutil

from torchsan.events import EventWriter, Kind
from torchsan.findings import Problem
from torchsan.supervisor.unobserved import unobserved_torch

CENSUS_SECONDS = 0.3
TERMINATE_GRACE_SECONDS = 1
POLL_SECONDS = 0.05


class Family:
    """The command and its descendants, remembered so that orphans can still be found."""

    def __init__(self, pid: int, log: EventWriter) -> None:
        self._root = psutil.Process(pid)
        self._members = {self._root}
        self._log = log
        self._reported: set[Problem] = set()
        self._next_census = 0.0

    def count(self) -> None:
        if time.monotonic() < self._next_census:
            return
        self._next_census = time.monotonic() + CENSUS_SECONDS
        for problem in set(filter(None, map(unobserved_torch, self._living()))) - self._reported:
            self._reported.add(problem)
            self._log.write(Kind.PROBLEM, **asdict(problem))

    def end(self) -> None:
        for stop in psutil.Process.terminate, psutil.Process.kill:
            for member in self._living():
                with contextlib.suppress(psutil.Error):
                    stop(member)
            deadline = time.monotonic() + TERMINATE_GRACE_SECONDS
            while self._living() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def _living(self) -> set[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            self._members.update(self._root.children(recursive=True))
        self._members = set(filter(_is_alive, self._members))
        return self._members


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
