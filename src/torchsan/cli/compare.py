"""Compare two recordings, which may come from different machines."""

import argparse
import os

from torchsan.cli.outputs import add_output_arguments, deliver, prepare_outputs
from torchsan.cli.usage import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser)
    parser.add_argument("a", metavar="DIR_A", help="the recording of side a")
    parser.add_argument("b", metavar="DIR_B", help="the recording of side b")


def execute(options: argparse.Namespace) -> int:
    from torchsan.diff.compare import Comparison, Side, mismatch
    from torchsan.recordings import Recording, Unreadable

    prepare_outputs(options)
    try:
        a, b = Side("a", Recording(options.a)), Side("b", Recording(options.b))
        if os.path.samefile(options.a, options.b):
            raise UsageError(f"{options.a} and {options.b} are one recording; record twice to see if a run repeats")
        if why := mismatch(a, b):
            raise UsageError(f"{options.a} and {options.b} are not recordings of one program: {why}")
        verdict = Comparison(a, b).verdict()
    except Unreadable as error:
        raise UsageError(error) from error
    return deliver(verdict, options)
