"""The arguments that `diff`, `record` and `replay` share."""

import argparse
from typing import TYPE_CHECKING

from torchsan.cli.outputs import OUTPUT_FLAGS, options_from
from torchsan.cli.restore import restore_killed_here
from torchsan.cli.run import RUN_FLAGS
from torchsan.cli.script import command_from

if TYPE_CHECKING:
    from torchsan.supervisor import RunSpec

RECORDING_FLAGS = ("steps", "max_size", "keep_files", "allow_uploads", *OUTPUT_FLAGS)
SETTINGS_HELP = (
    "A SETTING is one of: cpu, cuda, fp64, autocast=bf16, threads=N, mkldnn=off, tf32=on, tf32=off, flush-denormal, "
    "compile, gpus=N (virtual), python=PATH, env.NAME=VALUE. Repeat the option to combine them."
)


def add_setting_argument(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    parser.epilog = SETTINGS_HELP
    name = "settings" if flag == "--with" else None
    parser.add_argument(flag, dest=name, metavar="SETTING", action="append", default=[], help=purpose)


def prepare_recording(arguments: argparse.Namespace, name: str) -> "RunSpec":
    """Make the spec of the command to record. The project's settings for `run` do not apply to it."""
    from torchsan.config.settings import settings_for
    from torchsan.supervisor import RunSpec

    command = command_from(arguments.command, name)
    options = options_from(arguments, settings_for(command).without(*RUN_FLAGS))
    restore_killed_here()
    return RunSpec(command, options)
