"""Follow the ranks that this process starts, and end those that can never finish."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from os import listdir  # Bound now: the thread must not call a test's mock.
from pathlib import Path

import psutil

from torchsan.probe.distributed import rank
from torchsan.report.terminal import print_finding
from torchsan.runlog import EventWriter, RunDirectory
from torchsan.supervisor.live_ranks import Lookout
from torchsan.supervisor.process_tree import is_alive, signal_all
from torchsan.supervisor.ranks import RankWatch

POLL_SECONDS = 0.1


class HangWatch:
    def __init__(self, run: RunDirectory) -> None:
        self._run, self._log = run, EventWriter(run)
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        self._start_afresh()
        self._thread = threading.Thread(target=self._follow, name="torchsan", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    @contextlib.contextmanager
    def paused(self) -> Iterator[RankWatch]:
        """Pause, and yield what has been read. Then drop the logs, unless some rank still writes to its own."""
        with self._lock:
            try:
                yield self._lookout.ranks
            finally:
                if self.has_ended_ranks:
                    rank.become(None)
                if self._has_ranks() and rank.current() is None and (self.has_ended_ranks or not self._child_ranks()):
                    for path in *Path(self._run.ranks).iterdir(), Path(self._run.ending_flag):
                        path.unlink(missing_ok=True)
                    self._start_afresh()

    def _start_afresh(self) -> None:
        self._lookout = Lookout(self._run, self._log, print_finding, tells_faults=False)
        self.has_ended_ranks = False

    def _follow(self) -> None:
        while not self._is_closed.wait(POLL_SECONDS):
            with self._lock, contextlib.suppress(OSError):
                if self._has_ranks() and self._lookout.sees_fatal_fault():
                    self._end_ranks()

    def _has_ranks(self) -> bool:
        return bool(listdir(self._run.ranks))

    def _end_ranks(self) -> None:
        """Kill the ranks. Whoever waits for them, as their launcher or their peer, then fails by itself."""
        self.has_ended_ranks = True
        Path(self._run.ending_flag).touch()
        for process in self._child_ranks():
            with contextlib.suppress(psutil.Error):
                signal_all([process, *process.children(recursive=True)], signal.SIGKILL)

    def _child_ranks(self) -> list[psutil.Process]:
        ids = {name.partition("-")[0] for name in listdir(self._run.ranks)}  # A log's name starts with its pid.
        children = psutil.Process().children(recursive=True)
        return [child for child in children if str(child.pid) in ids and is_alive(child)]
