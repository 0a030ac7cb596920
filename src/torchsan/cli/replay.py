"""Run the op in a capsule under some settings. Nothing in the capsule is executed."""

import argparse
import os

from torchsan.cli.outputs import OUTPUT_FLAGS, deliver, options_from
from torchsan.cli.sides import add_setting_argument
from torchsan.cli.usage import say
from torchsan.config.errors import UsageError
from torchsan.config.flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_argument(parser, "--with", "a setting (default: the capsule's, without env. and python=)")
    parser.add_argument("--preload", metavar="FILE.py", help="run this file of yours first, to register kernels")
    add_flags(parser.add_argument, *OUTPUT_FLAGS)
    parser.add_argument("capsule", metavar="CAPSULE", help="the capsule's directory")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.supervisor.sides.replay import replay

    options = options_from(arguments)
    if arguments.preload and not os.path.isfile(arguments.preload):
        raise UsageError(f"cannot read {arguments.preload}: there is no such file")
    return deliver(replay(arguments.capsule, arguments.settings, arguments.preload or "", say), options)
