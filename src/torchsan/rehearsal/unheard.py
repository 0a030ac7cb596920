"""Find the changes in the working directory that nobody announced, by a look before and a look after."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator

from torchsan.findings import FileChange, FileState
from torchsan.rehearsal.scope import Scope
from torchsan.rehearsal.undo_log import UndoLog

MOST_FILES = 20_000
REASON = "native code or another process did this, unannounced"


class UnheardChanges:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._top = scope, os.getcwd()
        self._before, self._skipped = self._look(MOST_FILES, set())

    def find(self, log: UndoLog) -> Iterator[FileChange]:
        before, (after, _) = self._before, self._look(float("inf"), self._skipped)
        for path in sorted({*before, *after} - log.entries.keys()):
            if before.get(path) != after.get(path):
                verb = "created" if path not in before else "changed" if path in after else "deleted"
                yield FileChange(path, path in after, None, verb, FileState.NOT_UNDONE, reason=REASON)

    def _look(self, most: float, skipped: set[str]) -> tuple[dict[str, tuple[int, int]], set[str]]:
        """Each file's size and time, the nearest first, and the folders that were not reached."""
        files: dict[str, tuple[int, int]] = {}
        folders = deque([self._top])
        while folders and len(files) < most:
            with contextlib.suppress(OSError):
                for entry in os.scandir(folders.popleft()):
                    if entry.path in skipped or not self._scope.covers(entry.path):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    else:
                        status = entry.stat(follow_symlinks=False)
                        files[entry.path] = status.st_size, status.st_mtime_ns
        return files, set(folders)
