"""Offer declared options as flags of the command line, the cell magic or pytest."""

import argparse
from collections.abc import Callable

from torchsan.config import values
from torchsan.config.user_options import DECLARED


def add_flags(add_argument: Callable[..., object], *names: str, prefix: str = "--") -> None:
    """Add a flag for each option. What the parser then gives is fit for `Options.overridden`."""
    for name in names:
        option, flag = DECLARED[name], prefix + name.replace("_", "-")
        if option.parse is values.flag:
            add_argument(flag, help=option.help, action=argparse.BooleanOptionalAction)
        elif option.parse in (values.rules, values.families):
            add_argument(flag, help=option.help, metavar=option.metavar, action="append")
        else:
            add_argument(flag, help=option.help, metavar=option.metavar, type=checked_by(option.parse))


def given_flags(arguments: argparse.Namespace) -> dict[str, object]:
    return {name: value for name, value in vars(arguments).items() if name in DECLARED}


def checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Make an argument's type that only checks the text. argparse would replace the message of a ValueError."""

    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error
        return text

    return check
