"""Run a script or a command under the checks."""

import argparse
import errno
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from torchsan.cli.outputs import add_output_arguments, deliver, fill_in, prepare_outputs
from torchsan.cli.usage import UsageError, at_least, checked_by
from torchsan.config import values

if TYPE_CHECKING:
    from torchsan.config.settings import Settings
    from torchsan.events import RunDirectory

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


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
    add_rehearsal_arguments(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="where to keep the run's events and overwritten files")
    add_output_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_rehearsal_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-uploads",
        action=argparse.BooleanOptionalAction,
        help="let a rehearsal write to the Hugging Face Hub and to experiment trackers",
    )


def execute(options: argparse.Namespace) -> int:
    from torchsan.config import ProbeOptions
    from torchsan.events import UnreadableRun
    from torchsan.findings import Finding, Outcome, Problem, Verdict
    from torchsan.findings.suppression import is_suppressed
    from torchsan.report.printable import printable
    from torchsan.report.terminal import print_finding
    from torchsan.report.text import short_path
    from torchsan.supervisor import BrokenDriver, CannotStart, choose_gpus, supervise

    command = command_from(options.command, "run")
    settings = _configure(options)
    try:
        gpus = choose_gpus(options.gpus)
    except BrokenDriver as error:
        problem = Problem(Outcome.UNSUPPORTED, str(error), "repair the driver, or choose virtual GPUs with --gpus N")
        return deliver(Verdict(problems=[problem]), options)
    if options.gpu_memory and not gpus.virtual:
        raise UsageError(f"--gpu-memory is for virtual GPUs, and this would run on {gpus}; add --gpus N")
    run = _new_run(options.run_dir, settings)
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
        allow_uploads=options.allow_uploads,
    )

    def tell(finding: Finding) -> None:
        if not is_suppressed(finding, options.ignore):
            print_finding(finding)

    try:
        verdict = supervise(command, probe, gpus, watch_only=options.watch_only, tell=tell)
    except CannotStart as error:
        raise UsageError(error) from error
    except UnreadableRun as error:
        fix = "choose a --run-dir that can be written to, outside the folders that the command clears"
        verdict = Verdict(problems=[Problem(Outcome.INTERNAL_ERROR, str(error), fix)])
    return deliver(verdict, options)


def _configure(options: argparse.Namespace) -> "Settings":
    scripts = [Path(word) for word in options.command if word.endswith(".py") and os.path.isfile(word)][:1]
    settings = prepare_outputs(options, *(script.parent for script in scripts))
    if not options.watch_only:  # The flag overrides the settings that it cannot go with.
        if options.watch_only is None and not (options.steps or options.batches):
            options.watch_only = settings.watch_only
        fill_in(options, settings, "steps", "batches")
    if options.watch_only and (options.steps or options.batches):
        raise UsageError("--watch-only never stops or shortens the command, so it cannot go with --steps or --batches")
    fill_in(options, settings, "gpus", "keep_going", "allow_uploads")
    for script in scripts:
        _check_comments(script)
    return settings


def _check_comments(script: Path) -> None:
    import tokenize

    from torchsan.findings.suppression import ignore_comments, what_is_wrong_with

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


def command_from(words: list[str], name: str) -> list[str]:
    if words in ([], ["--"]):
        raise UsageError(f"give a script, as in `torchsan {name} train.py`, or a command after `--`")
    if words[0] == "--":
        return words[1:]
    script = words[0]
    try:
        with open(script, "rb"):
            return [sys.executable, *words]
    except OSError as error:
        hint = f"; to run a command, write `torchsan {name} -- {script} ...`" if shutil.which(script) else ""
        raise UsageError(f"cannot read the script {script!r}: {error.strerror}{hint}") from error


def _new_run(chosen: str | None, settings: "Settings") -> "RunDirectory":
    from torchsan.events import EventWriter, Kind, RunDirectory, UnreadableRun
    from torchsan.supervisor import automatic_run_directory, is_over

    if chosen is None:
        return automatic_run_directory(settings.runs_dir)
    run = RunDirectory(chosen)
    unusable = f"cannot use {run.path} as the run directory"
    try:
        run.create()
        if is_over(run):  # One that is still going on belongs to another node of this job.
            raise UsageError(f"{unusable}: it already holds a finished run")
    except UnreadableRun as error:
        raise UsageError(f"{unusable}: it already holds `run.json`") from error
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise UsageError(f"{unusable}: {error.strerror or error}") from error
        # A job that has waited for its turn in a queue should not lose it to us.
        run = automatic_run_directory()
        message = f"{unusable} ({error.strerror}), so this run's is {run.path}"
        EventWriter(run).write(Kind.PROBLEM, outcome="internal-error", message=message, fix="choose another --run-dir")
    return run
