"""Report again on an earlier run."""

import argparse

from torchsan.cli.outputs import OUTPUT_FLAGS, deliver, options_from
from torchsan.config.flags import add_flags, checked_by
from torchsan.config.values import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument, *OUTPUT_FLAGS)
    which = "of the runs that used one directory in turn (default: the last)"
    parser.add_argument("--attempt", metavar="N", type=checked_by(at_least(1)), help=which)
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="the run's directory, or one for each node")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.runlog import RunDirectory
    from torchsan.supervisor import judge

    options = options_from(arguments)
    runs = [RunDirectory(path) for path in dict.fromkeys(arguments.run_dirs)]
    return deliver(judge(runs, attempt=arguments.attempt and int(arguments.attempt)), options)
