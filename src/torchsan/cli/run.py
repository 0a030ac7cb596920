"""Run a script or a command under the checks."""

import argparse
import contextlib
import errno
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from torchsan.cli.outputs import add_output_arguments, deliver, fill_in, prepare_outputs
from torchsan.cli.restore import restore_killed_here
from torchsan.cli.usage import UsageError, at_least, checked_by, say_error
from torchsan.config import values

if TYPE_CHECKING:
    from torchsan.config.settings import Settings
    from torchsan.events import RunDirectory
    from torchsan.findings import Verdict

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
        "--watch-only",
        action=argparse.BooleanOptionalAction,
        help="for production jobs: report, never end the command, and exit with its status",
    )
    add_rehearsal_arguments(parser)
    parser.add_argument("--run-dir", metavar="DIR", help="where to keep the run's events, and what a rehearsal wrote")
    add_output_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_rehearsal_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-files",
        action=argparse.BooleanOptionalAction,
        help="leave what a rehearsal wrote in place, instead of putting your files back as they were",
    )
    parser.add_argument(
        "--allow-uploads",
        action=argparse.BooleanOptionalAction,
        help="let a rehearsal write to the Hugging Face Hub and to experiment trackers",
    )


def execute(options: argparse.Namespace) -> int:
    from torchsan.config import ProbeOptions
    from torchsan.findings import Finding, Outcome, Problem, Verdict
    from torchsan.findings.suppression import is_suppressed
    from torchsan.report.printable import printable
    from torchsan.report.terminal import print_finding
    from torchsan.report.text import short_path
    from torchsan.supervisor import BrokenDriver, CannotStart, choose_gpus, gpus_as_they_are, supervise

    command = command_from(options.command, "run")
    settings = _configure(options)
    try:
        gpus = gpus_as_they_are() if options.watch_only and options.gpus is None else choose_gpus(options.gpus)
    except BrokenDriver as error:
        problem = Problem(Outcome.UNSUPPORTED, str(error), "repair the driver, or choose virtual GPUs with --gpus N")
        return deliver(Verdict(problems=[problem]), options)
    if options.gpu_memory and not gpus.virtual:
        raise UsageError(f"--gpu-memory is for virtual GPUs, and this would run on {gpus}; add --gpus N")
    configured = f", with the settings in {short_path(str(settings.file))}" if settings.file else ""
    with contextlib.suppress(OSError):
        print(printable(f"torchsan: running on {gpus}{configured}"), file=sys.stderr, flush=True)
    restore_killed_here()
    run = _new_run(options.run_dir, settings)
    probe = ProbeOptions(
        run.path,
        gpus.virtual,
        bool(options.keep_going),
        options.steps,
        options.batches,
        machine=_machine(),
        gpu_memory=options.gpu_memory or settings.gpu_memory,
        user_code=settings.user_code,
        allow_uploads=options.allow_uploads,
        node=run.node,
    )

    def tell(finding: Finding) -> None:
        if not is_suppressed(finding, options.ignore):
            print_finding(finding)

    try:
        verdict = supervise(
            command, probe, gpus, watch_only=options.watch_only, keep_files=options.keep_files, tell=tell
        )
    except CannotStart as error:
        raise UsageError(error) from error
    return _deliver_with_own_status(verdict, options) if options.watch_only else deliver(verdict, options)


def _deliver_with_own_status(verdict: "Verdict", options: argparse.Namespace) -> int:
    """Schedulers act on a production job's status, so nothing but an explicit `--fail-on` changes it."""
    from torchsan.findings import Severity
    from torchsan.findings.suppression import suppress

    try:
        deliver(verdict, options)
    except UsageError as error:
        say_error(error)
    unsuppressed = suppress(verdict, options.ignore)
    if options.fail_on not in (None, "never") and unsuppressed.has_finding(Severity(options.fail_on)):
        return 1
    status = verdict.command_status or 0
    return status if status >= 0 else 128 - status


def _configure(options: argparse.Namespace) -> "Settings":
    scripts = [Path(word) for word in options.command if word.endswith(".py") and os.path.isfile(word)][:1]
    given_fail_on = options.fail_on
    settings = prepare_outputs(options, *(script.parent for script in scripts))
    if not options.watch_only:  # The flag overrides the settings that it cannot go with.
        if options.watch_only is None and not (options.steps or options.batches):
            options.watch_only = settings.watch_only
        fill_in(options, settings, "steps", "batches")
    if options.watch_only and (options.steps or options.batches):
        raise UsageError("--watch-only never stops or shortens the command, so it cannot go with --steps or --batches")
    fill_in(options, settings, "keep_files", "allow_uploads")
    if options.watch_only:  # These settings are there for rehearsals.
        options.fail_on = given_fail_on
    else:
        fill_in(options, settings, "gpus", "keep_going")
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
    if script.endswith(".ipynb"):
        raise UsageError(
            f"{script} is a notebook: put `%load_ext torchsan` in it, and `%%torchsan` at the top of a cell; "
            "or make a script of it with `jupyter nbconvert --to script`"
        )
    try:
        with open(script, "rb"):
            return [sys.executable, *words]
    except OSError as error:
        hint = f"; to run a command, write `torchsan {name} -- {script} ...`" if shutil.which(script) else ""
        raise UsageError(f"cannot read the script {script!r}: {error.strerror}{hint}") from error


def _new_run(chosen: str | None, settings: "Settings") -> "RunDirectory":
    from torchsan.events import EventWriter, Kind, RunDirectory, UnreadableRun
    from torchsan.events.layout import new_node
    from torchsan.supervisor import automatic_run_directory

    if chosen is None:
        return automatic_run_directory(settings.runs_dir)
    run = RunDirectory(chosen, new_node())
    unusable = f"cannot use {run.path} as the run directory"
    try:
        run.create()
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
