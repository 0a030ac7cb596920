"""Guard the user's files for the length of one rehearsal."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import psutil

from torchsan.findings import FileChange, FileState, Outcome, Problem
from torchsan.rehearsal import audit
from torchsan.rehearsal.history import Files, History, lay_out
from torchsan.rehearsal.in_progress import InProgress
from torchsan.rehearsal.keeper import Keeper
from torchsan.rehearsal.registry import Registry
from torchsan.rehearsal.scope import Scope
from torchsan.rehearsal.service import Service
from torchsan.rehearsal.undo import changes_in, undo
from torchsan.rehearsal.undo_log import UndoLog
from torchsan.rehearsal.unheard import UnheardChanges

T = TypeVar("T")
LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS, PAUSE_SHARE = 0.002, 0.1, 0.05
"""Most files are closed soon after they are opened, so that is when the keeper looks most often."""
SIGN_OF_LIFE_SECONDS = 1
UNREADABLE = Problem(
    Outcome.NOTHING_OBSERVED,
    "a process of the command changed files, and the system would not say which, so they are not undone",
    "run that program before the rehearsal, or outside it",
)


class FileGuard:
    """Guards the files that a command changes. A watched block has a `BlockGuard` instead."""

    def __init__(self, scope: Scope, *, keeps_files: bool, history: History | None = None) -> None:
        self._scope, self._keeps_files = scope, keeps_files
        self._log = UndoLog.create(scope.run, keeps_files=keeps_files)
        self._in_progress = InProgress(lambda: psutil.Process().children(recursive=True))
        self._keeper = Keeper(self._log, scope, self._in_progress)
        self._keeper.history = history
        self._service = Service(scope.run.node)
        self._unheard: UnheardChanges | None = None
        self._latest_look = self._next_sign_of_life = 0.0
        if not keeps_files:
            Registry().add(self._log)
        self._watchdog = _start_watchdog(self._log.folder)

    @property
    def address(self) -> str:
        return self._service.address

    @property
    def sees_all(self) -> bool:
        return self._keeper.sees_all

    def start(self, start_command: Callable[[], T], files: Files) -> T:
        self._service.filter(self._scope.run.node)
        self._keeper.sees_all = self._service.listener is not None
        if files:
            self._lay_out(files)
        self._unheard = None if self.sees_all else UnheardChanges(self._scope)
        self._service.start(self._keeper.before, self._pause)
        return self._service.run_filtered(start_command)

    def finish(self, *, has_ended_well: bool, keeps_written: bool = True) -> tuple[list[FileChange], list[Problem]]:
        """Undo the changes, unless they are to be kept. The command's processes must have ended."""
        self._service.close()
        if self._keeper.history:
            self._keeper.history.note(None, ())
        self._keeper.settle_all()
        self._keeper.end_preparation(is_complete=has_ended_well)
        unheard = list(self._unheard.find(self._log)) if self._unheard else []
        if self._keeps_files:
            changes = [*changes_in(self._log), *(replace(change, state=FileState.IN_PLACE) for change in unheard)]
            problems = []
        else:
            changes = undo(self._log, keeps_written=keeps_written)
            problems = failures_in(changes, self._scope.run.path)
            changes += unheard
        self._log.close()
        if not problems:
            Registry().remove(self._log)
        self._watchdog.communicate(b"\n")
        missed = self._service.listener and self._service.listener.has_missed_calls and not self._keeps_files
        return changes, [*self._keeper.problems.values(), *problems, *[UNREADABLE] * bool(missed)]

    def _lay_out(self, files: Files) -> None:
        """Change the files as if the command had, after its training began, so that none of them stays."""
        self._keeper.end_preparation()
        stop_announcing = audit.install(self._keeper.before)
        try:
            lay_out(files)
        finally:
            stop_announcing()
            self._keeper.settle_all()

    def _pause(self) -> float:
        now = time.monotonic()
        quiet = now - self._in_progress.latest_change
        pause = min(max(quiet * PAUSE_SHARE, LEAST_PAUSE_SECONDS), MOST_PAUSE_SECONDS)
        if quiet >= LEAST_PAUSE_SECONDS and now - self._latest_look >= pause:
            self._latest_look = now
            self._keeper.settle()
        if now >= self._next_sign_of_life:
            self._next_sign_of_life = now + SIGN_OF_LIFE_SECONDS
            self._log.show_life()
        return pause


def failures_in(changes: list[FileChange], run_dir: str) -> list[Problem]:
    if not any(change.state == FileState.NOT_UNDONE for change in changes):
        return []
    fix = f"remove the obstacle, and run `torchsan restore {run_dir}`"
    return [Problem(Outcome.INTERNAL_ERROR, "some of the rehearsal's changes to files could not be undone", fix)]


def _start_watchdog(folder: str) -> subprocess.Popen[bytes]:
    """Start a process that finishes the rehearsal if we are killed: our pipe to it then closes with no line."""
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    recover = [sys.executable, "-m", "torchsan.rehearsal.recovery", folder]
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read line || exec "$@"', "torchsan-watchdog", *recover],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=package_parent,
        start_new_session=True,
    )
