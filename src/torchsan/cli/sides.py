"""What `diff`, `record` and `replay` share: their options, and running a command under a side's settings."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchsan.cli.run import add_rehearsal_arguments
from torchsan.cli.usage import UsageError, at_least, checked_by
from torchsan.config import values
from torchsan.report.printable import printable

if TYPE_CHECKING:
    from torchsan.config import ProbeOptions
    from torchsan.config.sides import Settings
    from torchsan.findings import Problem, Verdict
    from torchsan.supervisor import Gpus

DEFAULT_SIZE = "256MiB"
SETTINGS_HELP = (
    "A SETTING is one of: cpu, cuda, fp64, autocast=bf16, threads=N, mkldnn=off, tf32=on, tf32=off, flush-denormal, "
    "compile, gpus=N (virtual), python=PATH, env.NAME=VALUE. Repeat the option to combine them."
)


class NoGpu(Exception):
    """A side needs a real GPU, and CUDA has none to give."""


def add_setting_argument(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    parser.epilog = SETTINGS_HELP
    name = "settings" if flag == "--with" else None
    parser.add_argument(flag, dest=name, metavar="SETTING", action="append", default=[], help=purpose)


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", metavar="K", type=at_least(1), help="stop after K optimizer steps")
    parser.add_argument(
        "--max-size",
        metavar="SIZE",
        type=checked_by(values.size),
        default=DEFAULT_SIZE,
        help="the most that a recording's fingerprints and capsules may take (default: %(default)s)",
    )
    add_rehearsal_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def settings_from(words: list[str]) -> "Settings":
    from torchsan.config.sides import BadSetting, parse_settings

    try:
        return parse_settings(words)
    except BadSetting as error:
        raise UsageError(error) from error


def gpus_for(settings: "Settings") -> "Gpus":
    from torchsan.supervisor import BrokenDriver, choose_gpus

    if not settings.needs_real_gpu:
        return choose_gpus(settings.virtual_gpus)
    try:
        with _environment(settings.environment):
            gpus = choose_gpus(None)
    except BrokenDriver as error:
        raise NoGpu(error) from error
    if not gpus.real:
        raise NoGpu("this machine has no real GPU")
    return gpus


def no_gpu_problem(error: NoGpu, fix: str) -> "Problem":
    from torchsan.findings import Outcome, Problem

    return Problem(Outcome.UNSUPPORTED, f"{error}, and virtual ones say nothing about a GPU's arithmetic", fix)


def run_under(
    settings: "Settings", command: list[str], probe: "ProbeOptions", output: str, *, keep_files: bool = False
) -> "Verdict":
    """`output` is the folder for the recording."""
    from torchsan.supervisor import CannotStart, supervise

    gpus = gpus_for(settings)
    if python := settings.get("python"):
        is_python = command[0] == sys.executable or command[0] in ("python", "python3")
        command = [os.path.abspath(python), *command[1:]] if is_python else command
    probe = probe._replace(virtual_gpus=gpus.virtual, machine=os.urandom(8).hex())
    try:
        with _environment(settings.environment):
            return supervise(command, probe, gpus, keep_files=keep_files, outputs=[output])
    except CannotStart as error:
        raise UsageError(error) from error


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def say(text: str) -> None:
    print(printable(f"torchsan: {text}"), file=sys.stderr, flush=True)
