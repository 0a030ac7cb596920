"""Wrong usage: one message, and status 2."""

import argparse
import contextlib
import difflib
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from torchsan.config import values
from torchsan.report.printable import printable

T = TypeVar("T")


class UsageError(Exception):
    pass


def say_error(error: Exception | str) -> None:
    with contextlib.suppress(OSError):
        for line in str(error).split("\n"):
            print(f"torchsan: error: {printable(line)}", file=sys.stderr)


def checked_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """As an argument's type. argparse would replace a ValueError's message with one of its own."""

    def check(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return check


def at_least(least: int) -> Callable[[str], int]:
    return checked_by(values.at_least(least))


def unknown(kind: str, name: str, known: Iterable[str], listed_by: str) -> UsageError:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else f"`{listed_by}` lists them"
    return UsageError(f"there is no {kind} {name!r}; {hint}")
