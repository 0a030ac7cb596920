"""Keep each file that watched code overwrites or deletes. Nothing is undone: a later test or cell may need it."""

import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import psutil

from torchsan.findings import FileChange, Problem
from torchsan.integrations.mocks import unmocked
from torchsan.rehearsal import audit
from torchsan.rehearsal.changes import Change
from torchsan.rehearsal.in_progress import InProgress
from torchsan.rehearsal.keeper import Keeper
from torchsan.rehearsal.listing import log_changes
from torchsan.rehearsal.scope import Scope
from torchsan.rehearsal.service import Service
from torchsan.rehearsal.undo import changes_in
from torchsan.rehearsal.undo_log import UndoLog
from torchsan.runlog import EventWriter, Kind, RunDirectory
from torchsan.supervisor import automatic_run_directory


class BlockGuard:
    """Keeps a block's files, using Python's audit hook. A kernel's filter could not be lifted after the block."""

    def __init__(self, logs: RunDirectory, runs_dir: Path | None, scratch: Sequence[str]) -> None:
        self._run = automatic_run_directory(runs_dir)
        self._log = UndoLog.create(self._run, keeps_files=True)
        self._listed: dict[str, FileChange] = {}
        self._has_changes, self._pid = False, os.getpid()
        self._service = Service(self._run.node)
        self.address = self._service.address
        me = psutil.Process()
        in_progress = InProgress(lambda: [me, *me.children(recursive=True)])
        self._keeper = Keeper(self._log, Scope(self._run, None, [logs.path, *scratch]), in_progress)
        self._service.start(self._before, lambda: None)
        from_fork = audit.over_socket(self.address, logs, EventWriter(logs))
        self._stop_announcing = audit.install(functools.partial(self._announce, logs.path, from_fork))

    def take_changes(self) -> tuple[list[FileChange], list[Problem]]:
        """The files overwritten or deleted since the last call, and what was refused."""
        if not self._has_changes:
            return [], []
        self._has_changes = False
        problems, self._keeper.problems = self._keeper.problems, {}
        with self._keeper.lock:
            self._keeper.settle(is_urgent=True)
            changes = list(changes_in(self._log, lambda entry: bool(entry.before) and entry.path not in self._listed))
        self._listed.update({change.path: change for change in changes})
        return changes, list(problems.values())

    def close(self) -> None:
        self._stop_announcing()
        self._service.close()
        self._keeper.settle_all()
        self.take_changes()
        if self._listed:
            log = EventWriter(self._run)
            log_changes(self._listed.values(), self._run, log)
            log.write(Kind.COMMAND_STARTED, command=[], virtual_gpus=0, real_gpus=0)
            log.write(Kind.COMMAND_ENDED, status=0, interrupted_by=None)
            self._log.close()
        else:
            shutil.rmtree(self._run.path, ignore_errors=True)

    def _announce(self, logs: str, from_fork: audit.Announce, change: Change) -> int:
        if change.path.startswith(logs):
            return 0
        with unmocked():
            return self._before(change) if os.getpid() == self._pid else from_fork(change)

    def _before(self, change: Change) -> int:
        self._has_changes = True
        return self._keeper.before(change)
