"""Run a program under two settings, and find the first op that is wrong under one."""

import argparse
import shlex
from typing import TYPE_CHECKING

from torchsan.cli.outputs import deliver
from torchsan.cli.script import add_command_argument
from torchsan.cli.sides import RECORDING_FLAGS, add_setting_argument, prepare_recording
from torchsan.cli.usage import say
from torchsan.config.flags import add_flags

if TYPE_CHECKING:
    from torchsan.config.sides import SideSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_argument(parser, "--a", "a setting of the first side (default: cpu)")
    add_setting_argument(parser, "--b", "a setting of the second side (default: cuda, or cpu if --a is given)")
    parser.add_argument("--out", metavar="DIR", help="keep both recordings here, and not only the capsules")
    add_flags(parser.add_argument, *RECORDING_FLAGS)
    add_command_argument(parser, "[--a SETTING]... [--b SETTING]...")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.config.sides import parse_settings
    from torchsan.supervisor.sides.diff import diff
    from torchsan.supervisor.sides.spec import NoGpu

    a = parse_settings(arguments.a or ["cpu"])
    b = parse_settings(arguments.b or ["cpu" if arguments.a else "cuda"])
    spec = prepare_recording(arguments, "diff")
    try:
        verdict = diff(spec, a, b, arguments.out, say)
    except NoGpu as error:
        verdict = error.verdict(_how_to_record(a, b, arguments.command))
    return deliver(verdict, spec.options)


def _how_to_record(a: "SideSettings", b: "SideSettings", command: list[str]) -> str:
    from torchsan.runlog.secrets import command_without_secrets

    command = ["--", *command_without_secrets(command[1:])] if command[0] == "--" else command_without_secrets(command)

    def record(name: str, settings: "SideSettings") -> str:
        options = [part for word in settings.shown_words for part in ("--with", word)]
        line = shlex.join(["torchsan", "record", "--out", name, *options, *command])
        return f"`{line}` {'on a machine with a GPU' if settings.needs_real_gpu else 'here'}"

    advice = f"run {record('a', a)} and {record('b', b)}, then `torchsan compare a b`"
    return advice + "; put your own values in place of ***" * ("***" in advice)
