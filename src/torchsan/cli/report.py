"""Report again on an earlier run."""

import argparse

from torchsan.cli.outputs import add_output_arguments, deliver, prepare_outputs
from torchsan.cli.usage import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser)
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="the run's directory, or one for each node")


def execute(options: argparse.Namespace) -> int:
    from torchsan.events import RunDirectory, UnreadableRun
    from torchsan.supervisor import judge

    prepare_outputs(options)
    try:
        return deliver(judge([RunDirectory(path) for path in dict.fromkeys(options.run_dirs)]), options)
    except UnreadableRun as error:
        raise UsageError(error) from error
