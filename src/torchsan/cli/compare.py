"""Compare two recordings, which may come from different machines."""

import argparse
import os

from torchsan.cli.outputs import OUTPUT_FLAGS, deliver, options_from
from torchsan.config.errors import UsageError
from torchsan.config.flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument, *OUTPUT_FLAGS)
    parser.add_argument("a", metavar="DIR_A", help="the recording of side a")
    parser.add_argument("b", metavar="DIR_B", help="the recording of side b")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.diff.compare import Comparison, Side, mismatch
    from torchsan.recordings.reading import Recording

    options, both = options_from(arguments), f"{arguments.a} and {arguments.b}"
    a, b = Side("a", Recording(arguments.a)), Side("b", Recording(arguments.b))
    if os.path.samefile(arguments.a, arguments.b):
        raise UsageError(f"{both} are one recording; record twice to see if a run repeats")
    if why := mismatch(a, b):
        raise UsageError(f"{both} are not recordings of one program: {why}")
    return deliver(Comparison(a, b).verdict(), options)
