"""Keep signals from failing the calls that the kernel's filter holds.

A call that the keeper has not yet taken up ends with EINTR if a handled signal arrives, such as a DataLoader's SIGCHLD.
Without the filter it never does, so few callers try again. Python does for `open`.
"""

import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

from torchsan.rehearsal.native_writers import wrap_native_writers

CALLS = "chmod chown lchown link mkdir mkfifo remove rename replace rmdir symlink truncate unlink utime"


class _Retried:
    """Retries a call that a signal has interrupted. A plain function would become a method where a class keeps it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self.__module__, self.__doc__ = function, "os", function.__doc__
        self.__name__ = self.__qualname__ = function.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        while True:
            with contextlib.suppress(InterruptedError):
                return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def install() -> None:
    """Wrap the calls that a signal can fail, for the life of the process."""
    for name in CALLS.split():
        setattr(os, name, retried := _Retried(original := getattr(os, name)))
        for supported in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            supported.update([retried] * (original in supported))
    wrap_native_writers(_without_signals)


def _without_signals(_: object, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a native call with signals blocked. Python's handlers would wait for its end in any case."""
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, handled)
    try:
        return original(*args, **kwargs)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
