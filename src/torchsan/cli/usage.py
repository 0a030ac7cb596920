"""Wrong usage: one message, and status 2."""

import argparse
import difflib
from collections.abc import Callable, Iterable


class UsageError(Exception):
    pass


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number, {least} or more, but got {text!r}")
        return int(text)

    return parse


def unknown(kind: str, name: str, known: Iterable[str], listed_by: str) -> UsageError:
    nearest = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean `{nearest[0]}`?" if nearest else f"`{listed_by}` lists them"
    return UsageError(f"there is no {kind} {name!r}; {hint}")
