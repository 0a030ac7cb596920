"""Wrong usage: one message, and status 2."""

import argparse
import difflib
from collections.abc import Callable, Iterable
from typing import TypeVar

from torchsan.config import values

T = TypeVar("T")


class UsageError(Exception):
    pass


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
