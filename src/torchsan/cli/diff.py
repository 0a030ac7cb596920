"""Run a program under two settings, and find the first op that is wrong under one."""

import argparse
import contextlib
import glob
import os
import shlex
import shutil
import tempfile
from typing import TYPE_CHECKING

from torchsan.cli import sides
from torchsan.cli.outputs import add_output_arguments, deliver

if TYPE_CHECKING:
    from torchsan.cli.recording import Program
    from torchsan.config.sides import Settings
    from torchsan.findings import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sides_usage = "%(prog)s [--a SETTING]... [--b SETTING]... [OPTIONS]"
    parser.usage = f"{sides_usage} SCRIPT.py [ARGS...]\n       {sides_usage} -- COMMAND..."
    sides.add_setting_argument(parser, "--a", "a setting of the first side (default: cpu)")
    sides.add_setting_argument(parser, "--b", "a setting of the second side (default: cuda, or cpu if --a is given)")
    parser.add_argument("--out", metavar="DIR", help="keep both recordings here, and not only the capsules")
    add_output_arguments(parser)
    sides.add_recording_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    from torchsan.cli.recording import Program, empty_folder
    from torchsan.findings import Verdict
    from torchsan.supervisor import automatic_run_directory

    a = sides.settings_from(options.a or ["cpu"])
    b = sides.settings_from(options.b or ["cpu" if options.a else "cuda"])
    program = Program.from_options(options, "diff")
    try:
        for settings in a, b:
            sides.gpus_for(settings)
    except sides.NoGpu as error:
        return deliver(Verdict(problems=[sides.no_gpu_problem(error, _how_to_record(a, b, options.command))]), options)
    folder = empty_folder(options.out) if options.out else automatic_run_directory(program.runs_dir).path
    try:
        verdict = _compare(program, a, b, folder, options.steps)
    finally:
        if not options.out:
            _keep_only_capsules(folder)
    return deliver(program.with_traces(verdict), options)


def _compare(program: "Program", a: "Settings", b: "Settings", folder: str, steps: int | None) -> "Verdict":
    from torchsan.cli.recording import empty_folder
    from torchsan.diff.compare import Comparison
    from torchsan.findings import Verdict

    recorded, settings = [], {"a": a, "b": b}
    for name in settings:
        sides.say(f"running side {name} ({settings[name]})")
        side = program.record(name, settings[name], empty_folder(os.path.join(folder, name)), steps)
        recorded.append(side)
        if interrupted_by := side.recording.manifest.interrupted_by:
            break
    if len(recorded) == 1:
        return Verdict(interrupted_by=interrupted_by, steps=recorded[0].steps)
    comparison = Comparison(*recorded)
    while not interrupted_by and (wanted := comparison.wanted_repeat()):
        side, count = wanted
        sides.say(f"running side {side} again up to step {count - 1}, to see whether it repeats itself")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            repeat = program.record(side.name, settings[side.name], scratch, min(count, steps or count))
            if not (interrupted_by := repeat.recording.manifest.interrupted_by):
                comparison.add_repeat(side, repeat)
    verdict = comparison.verdict()
    verdict.interrupted_by = interrupted_by
    return verdict


def _how_to_record(a: "Settings", b: "Settings", command: list[str]) -> str:
    from torchsan.events.secrets import command_without_secrets

    command = ["--", *command_without_secrets(command[1:])] if command[0] == "--" else command_without_secrets(command)

    def record(name: str, settings: "Settings") -> str:
        options = [part for word in settings.shown_words for part in ("--with", word)]
        line = shlex.join(["torchsan", "record", "--out", name, *options, *command])
        return f"`{line}` {'on a machine with a GPU' if settings.needs_real_gpu else 'here'}"

    advice = f"run {record('a', a)} and {record('b', b)}, then `torchsan compare a b`"
    return advice + "; put your own values in place of ***" * ("***" in advice)


def _keep_only_capsules(folder: str) -> None:
    """The folder was made as a run directory, only to get a place among the others."""
    from torchsan.events import RunDirectory

    run = RunDirectory(folder)
    sides_folders = [os.path.join(folder, name) for name in "ab"]
    for part in run.manifest, *(path for side in sides_folders for path in glob.glob(glob.escape(side) + "/*.json*")):
        with contextlib.suppress(OSError):
            os.remove(part)
    for part in run.events, run.ranks, run.files:
        shutil.rmtree(part, ignore_errors=True)
    for part in *sides_folders, folder:
        with contextlib.suppress(OSError):
            os.rmdir(part)
