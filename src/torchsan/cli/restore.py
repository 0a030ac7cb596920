"""Undo the files of a rehearsal that was killed, or that kept them."""

import argparse
import contextlib
import sys

from torchsan.cli.usage import UsageError
from torchsan.report.printable import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the rehearsal's directory")


def execute(options: argparse.Namespace) -> int:
    from torchsan.events import EventReader, RunDirectory, UnreadableRun
    from torchsan.findings import FileState
    from torchsan.rehearsal.listing import file_changes
    from torchsan.rehearsal.recovery import CannotRestore, restore
    from torchsan.report.terminal import print_files

    run = RunDirectory(options.run_dir)
    try:
        restore(run)
        changes = file_changes(run, EventReader(run).read_new())  # With those that the watchdog has undone.
    except (CannotRestore, UnreadableRun, OSError, TypeError, ValueError) as error:
        raise UsageError(error) from error
    print_files(changes)
    if any(change.state == FileState.NOT_UNDONE for change in changes):
        print("torchsan: some changes could not be undone; remove the obstacle, and try again", file=sys.stderr)
        return 4
    print("torchsan: the rehearsal is undone", file=sys.stderr)
    return 0


def restore_killed_here() -> None:
    """Before any run, which would otherwise take a killed rehearsal's files for the user's."""
    from torchsan.rehearsal.recovery import restore_killed_rehearsals

    for run_dir, changes in restore_killed_rehearsals().items():
        from torchsan.report.terminal import print_files

        with contextlib.suppress(OSError):
            print(printable(f"torchsan: a rehearsal was killed here, with its files in {run_dir}"), file=sys.stderr)
            print_files(changes)
