"""Observe the error that ends the process, log it, and pass it to listeners."""

import atexit
import os
import sys
from collections.abc import Callable
from types import TracebackType

from torchsan.runlog import EventWriter, Kind

MOST_CHARACTERS = 20_000


class UncaughtErrors:
    def __init__(self, log: EventWriter) -> None:
        self.listeners: list[Callable[[BaseException], None]] = []
        self._log = log
        self._last: BaseException | None = None

    def install(self, ending_flag: str) -> None:
        previous = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            self.hear(error)
            if not os.path.exists(ending_flag):  # A launcher's traceback about our SIGTERM would read as a crash.
                previous(kind, error, error.__traceback__)

        sys.excepthook = hook
        # For a script that installs a hook of its own, and does not call ours.
        atexit.register(lambda: self.hear(getattr(sys, "last_value", None)))

    def listen(self, on_error: Callable[[BaseException], None], on_exit: Callable[[], None]) -> Callable[[], None]:
        """Add listeners for the fatal error and for the exit. Return the function that removes them."""

        def stop() -> None:
            atexit.unregister(on_exit)
            self.listeners.remove(on_error)

        self.listeners.append(on_error)
        atexit.register(on_exit)
        return stop

    def hear(self, error: BaseException | None) -> None:
        """Log the fatal error and call the listeners, once however often it is reported."""
        if error is None or error is self._last:
            return
        self._last = error
        for listener in self.listeners:
            try:
                listener(error)
            except Exception as ours:  # The script's own error must still be shown.
                message = f"explaining the script's error failed: {describe(ours)}"
                self._log.write(Kind.PROBLEM, outcome="internal-error", message=message, fix="please report this")
        self._log.write(Kind.UNCAUGHT, error="\n".join(map(_stored, chain_of(error))))


def chain_of(error: BaseException | None) -> list[BaseException]:
    """The error, then those that it was raised from."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def describe(error: BaseException) -> str:
    """The error's type and text, which may hold a secret."""
    try:
        text = str(error)
    except Exception:
        text = ""
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 2]}\n{text[-MOST_CHARACTERS // 2 :]}"
    return f"{type(error).__name__}: {text}"


def _stored(error: BaseException) -> str:
    """Return the error's type and an outline of its text. The text itself may quote secrets."""
    from torchsan.runlog.marks import outline

    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return "ModuleNotFoundError: No module named 'torch'"
    return f"{type(error).__name__}: {outline(describe(error))}"
