"""Report again on an earlier run."""

import argparse

from torchsan.cli.outputs import add_output_arguments, deliver, prepare_outputs
from torchsan.cli.usage import UsageError, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser)
    parser.add_argument(
        "--attempt",
        metavar="N",
        type=at_least(1),
        help="of the runs that used one directory in turn (default: the last)",
    )
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="the run's directory, or one for each node")


def execute(options: argparse.Namespace) -> int:
    from torchsan.events import RunDirectory, UnreadableRun
    from torchsan.supervisor import judge

    prepare_outputs(options)
    runs = [RunDirectory(path) for path in dict.fromkeys(options.run_dirs)]
    try:
        return deliver(judge(runs, attempt=options.attempt), options)
    except UnreadableRun as error:
        raise UsageError(error) from error
