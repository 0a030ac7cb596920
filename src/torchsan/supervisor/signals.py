"""Let each signal reach the command exactly once.

The command stays in our process group, so that the terminal, pdb and job control work as they do without us. A signal
for the whole group, such as Ctrl-C, then reaches it directly, and one for us alone must be passed on. No portable call
tells the two apart, so a witness sits in the group, and dies of the first kind only.
"""

import signal
import subprocess
from collections import deque
from types import FrameType
from typing import Self

INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
NOTICES = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
REAL_TIME = tuple(number for number in signal.valid_signals() if number >= getattr(signal, "SIGRTMIN", signal.NSIG))
RELAYED = (*INTERRUPTS, *NOTICES, *REAL_TIME)
WITNESS_SECONDS = 0.1


class SignalRelay:
    def __init__(self) -> None:
        self.interrupted_by: int | None = None
        self.has_reached_group = False
        """Whether a signal has gone to the whole process group."""
        self._pending: deque[int] = deque()

    def __enter__(self) -> Self:
        # An ignored signal stays ignored, as under nohup: the command inherits that.
        heard = [number for number in RELAYED if signal.getsignal(number) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._receive) for number in heard}
        self._witness = _start_witness()
        return self

    def __exit__(self, *_: object) -> None:
        self._witness.communicate()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def witness(self) -> int:
        return self._witness.pid

    def has_pending(self) -> bool:
        return bool(self._pending)

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._pending.append(number)
        if number in INTERRUPTS and self.interrupted_by is None:
            self.interrupted_by = number

    def pass_on(self, command: subprocess.Popen[bytes]) -> None:
        if not self._pending:
            return
        try:
            self._witness.wait(WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            while self._pending:
                command.send_signal(self._pending.popleft())
        else:
            self.has_reached_group = True
            self._pending.clear()
            self._witness.communicate()
            self._witness = _start_witness()


def _start_witness() -> subprocess.Popen[bytes]:
    """Start a shell that waits on a pipe from us, and so cannot outlive us."""
    return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read line"], stdin=subprocess.PIPE, env={})
