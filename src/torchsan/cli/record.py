"""Record a run under some settings, for `compare`."""

import argparse

from torchsan.cli.outputs import deliver
from torchsan.cli.script import add_command_argument
from torchsan.cli.sides import RECORDING_FLAGS, add_setting_argument, prepare_recording
from torchsan.cli.usage import say
from torchsan.config.flags import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", required=True, help="a new or empty directory for the recording")
    add_setting_argument(parser, "--with", "a setting of the run (default: cuda if there is a GPU, else cpu)")
    add_flags(parser.add_argument, *RECORDING_FLAGS)
    add_command_argument(parser, "--out DIR [--with SETTING]...")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.config.sides import parse_settings
    from torchsan.supervisor.sides.record import record

    settings = parse_settings(arguments.settings) if arguments.settings else None
    spec = prepare_recording(arguments, "record")
    return deliver(record(spec, settings, arguments.out, say), spec.options)
