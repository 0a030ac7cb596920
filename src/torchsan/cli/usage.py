"""torchsan's own lines on stderr: progress, and wrong usage."""

import difflib
import io
import sys
from collections.abc import Iterable
from typing import Any

from torchsan.config.errors import UsageError
from torchsan.report.printable import printable


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def forgive_stderr() -> None:
    """Drop what stderr does not take, if it is closed or full or its reader has left. The status must not change."""
    if sys.stderr is None:  # `print` would fall back on stdout, which is the script's.
        sys.stderr = io.StringIO()
    elif (stream := sys.__stderr__) and stream is sys.stderr:
        file = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)


def say(text: str) -> None:
    print(printable(f"torchsan: {text}"), file=sys.stderr, flush=True)


def say_error(error: Exception | str) -> None:
    for line in str(error).split("\n"):
        say(f"error: {line}")


def unknown(kind: str, name: str, known: Iterable[str], listed_by: str) -> UsageError:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else f"`{listed_by}` lists them"
    return UsageError(f"there is no {kind} {name!r}; {hint}")
