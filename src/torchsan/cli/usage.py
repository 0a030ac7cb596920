"""torchsan's own lines on stderr: progress, and wrong usage."""

import contextlib
import difflib
import sys
from collections.abc import Iterable

from torchsan.config.errors import UsageError
from torchsan.report.printable import printable


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(f"torchsan: {text}"), file=sys.stderr, flush=True)


def say_error(error: Exception | str) -> None:
    for line in str(error).split("\n"):
        say(f"error: {line}")


def unknown(kind: str, name: str, known: Iterable[str], listed_by: str) -> UsageError:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else f"`{listed_by}` lists them"
    return UsageError(f"there is no {kind} {name!r}; {hint}")
