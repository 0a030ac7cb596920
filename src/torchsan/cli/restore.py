"""Undo the files of a rehearsal that was killed, or that kept them."""

import argparse
import contextlib

from torchsan.cli.usage import say
from torchsan.config.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the rehearsal's directory")


def execute(arguments: argparse.Namespace) -> int:
    from torchsan.findings import FileState
    from torchsan.rehearsal.listing import file_changes
    from torchsan.rehearsal.recovery import CannotRestore, restore
    from torchsan.report.terminal import print_files
    from torchsan.runlog import EventReader, RunDirectory

    run = RunDirectory(arguments.run_dir)
    try:
        restore(run)
        changes = file_changes(run, EventReader(run).read_new())  # With those that the watchdog has undone.
    except (CannotRestore, OSError, TypeError, ValueError) as error:
        raise UsageError(error) from error
    print_files(changes)
    if any(change.state == FileState.NOT_UNDONE for change in changes):
        say("some changes could not be undone; remove the obstacle, and try again")
        return 4
    say("the rehearsal is undone")
    return 0


def restore_killed_here() -> None:
    """Undo the rehearsals that were killed here. A new run would take their files for the user's."""
    from torchsan.rehearsal.recovery import restore_killed_rehearsals
    from torchsan.report.terminal import print_files

    for run_dir, changes in restore_killed_rehearsals().items():
        say(f"a rehearsal was killed here, with its files in {run_dir}")
        with contextlib.suppress(OSError):
            print_files(changes)
