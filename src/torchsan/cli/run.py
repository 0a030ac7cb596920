"""Run a script or a command under the checks."""

import argparse
import os
import shutil
import sys
import tokenize
from pathlib import Path
from typing import TYPE_CHECKING

from torchsan.cli.outputs import add_output_arguments, deliver, fill_in, prepare_outputs
from torchsan.cli.usage import UsageError, at_least, checked_by
from torchsan.config import values
from torchsan.config.settings import Settings
from torchsan.findings.suppression import ignore_comments, what_is_wrong_with

if TYPE_CHECKING:
    from torchsan.events import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SCRIPT.py [ARGS...]\n       %(prog)s [OPTIONS] -- COMMAND..."
    parser.add_argument(
        "--gpus",
        metavar="N",
        type=at_least(0),
        help="use N virtual GPUs, or with 0 the CPU (default: the real GPUs if there are any, else 2 virtual ones)",
    )
    parser.add_argument(
        "--gpu-memory",
        metavar="SIZE",
        type=checked_by(values.size),
        help="give each virtual GPU this much memory, such as 16GiB, and raise CUDA's out-of-memory error beyond it",
    )
    parser.add_argument(
        "--keep-going", action=argparse.BooleanOptionalAction, help="go on past each fault, and list them all"
    )
    parser.add_argument("--steps", metavar="K", type=at_least(1), help="stop after K optimizer steps")
    parser.add_argument(
        "--batches", metavar="K", type=at_least(1), help="shorten each DataLoader epoch to about K batches"
    )
    parser.add_argument(
        "--watch-only", action=argparse.BooleanOptionalAction, help="report a hang, but never end the command"
    )
    parser.add_argument("--run-dir", metavar="DIR", help="where to keep the run's events and overwritten files")
    add_output_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    from torchsan.config import ProbeOptions
    from torchsan.events import UnreadableRun
    from torchsan.findings import Outcome, Problem, Verdict
    from torchsan.report.terminal import print_finding
    from torchsan.report.text import printable, short_path
    from torchsan.supervisor import BrokenDriver, CannotStart, choose_gpus, supervise

    command = _command(options.command)
    settings = _configure(options)
    try:
        gpus = choose_gpus(options.gpus)
    except BrokenDriver as error:
        problem = Problem(Outcome.UNSUPPORTED, str(error), "repair the driver, or choose virtual GPUs with --gpus N")
        return deliver(Verdict(problems=[problem]), options)
    if options.gpu_memory and not gpus.virtual:
        raise UsageError(f"--gpu-memory is for virtual GPUs, and this would run on {gpus}; add --gpus N")
    run = _new_run(options.run_dir)
    configured = f", with the settings in {short_path(str(settings.file))}" if settings.file else ""
    print(printable(f"torchsan: running on {gpus}{configured}"), file=sys.stderr, flush=True)
    probe = ProbeOptions(
        run.path,
        gpus.virtual,
        options.keep_going,
        options.steps,
        options.batches,
        machine=_machine(),
        gpu_memory=options.gpu_memory or settings.gpu_memory,
        user_code=settings.user_code,
    )
    try:
        verdict = supervise(command, probe, gpus, watch_only=options.watch_only, tell=print_finding)
    except CannotStart as error:
        raise UsageError(error) from error
    except UnreadableRun as error:
        fix = "choose a --run-dir outside the folders that the command clears"
        verdict = Verdict(problems=[Problem(Outcome.NOTHING_OBSERVED, str(error), fix)])
    return deliver(verdict, options)


def _configure(options: argparse.Namespace) -> Settings:
    scripts = [Path(word) for word in options.command if word.endswith(".py") and os.path.isfile(word)][:1]
    settings = prepare_outputs(options, *(script.parent for script in scripts))
    if not options.watch_only:  # The flag overrides the settings that it cannot go with.
        if options.watch_only is None and not (options.steps or options.batches):
            options.watch_only = settings.watch_only
        fill_in(options, settings, "steps", "batches")
    if options.watch_only and (options.steps or options.batches):
        raise UsageError("--watch-only never stops or shortens the command, so it cannot go with --steps or --batches")
    fill_in(options, settings, "gpus", "keep_going", "run_dir")
    for script in scripts:
        _check_comments(script)
    return settings


def _check_comments(script: Path) -> None:
    try:
        with tokenize.open(script) as file:
            source = file.read()
    except (OSError, SyntaxError, ValueError):
        return  # Python will say so better.
    for line, name in ignore_comments(source):
        if mistake := what_is_wrong_with(name):
            raise UsageError(f"{script}:{line}: {mistake}")


def _machine() -> str:
    """Each run has its own, so one host can rehearse several nodes. The tasks of one `srun` share their host's."""
    return os.environ.get("SLURMD_NODENAME") or os.urandom(8).hex()


def _command(words: list[str]) -> list[str]:
    if words in ([], ["--"]):
        raise UsageError("give a script, as in `torchsan run train.py`, or a command after `--`")
    if words[0] == "--":
        return words[1:]
    script = words[0]
    try:
        with open(script, "rb"):
            return [sys.executable, *words]
    except OSError as error:
        hint = f"; to run a command, write `torchsan run -- {script} ...`" if shutil.which(script) else ""
        raise UsageError(f"cannot read the script {script!r}: {error.strerror}{hint}") from error


def _new_run(chosen: str | None) -> "RunDirectory":
    from torchsan.events import RunDirectory, UnreadableRun
    from torchsan.supervisor import automatic_run_directory, is_over

    run = automatic_run_directory() if chosen is None else RunDirectory(chosen)
    try:
        run.create()
    except OSError as error:
        raise UsageError(f"cannot use {run.path} as the run directory: {error.strerror or error}") from error
    except UnreadableRun as error:
        raise UsageError(f"cannot use {run.path} as the run directory: it already holds `run.json`") from error
    if is_over(run):  # One that is still going on belongs to another node of this job.
        raise UsageError(f"cannot use {run.path} as the run directory: it already holds a finished run")
    return run
