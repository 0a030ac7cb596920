"""Keep the files as they stood before each change, and put such a moment back, as a kill would have left it."""

import os
import shutil
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchsan.rehearsal import copies
from torchsan.rehearsal.changes import Change
from torchsan.rehearsal.undo_log import ABSENT, FOLDER, stamp_of

Files = Mapping[str, str]
"""By each changed path: ABSENT, FOLDER, or the path of a copy of the file."""


class Moment(NamedTuple):
    time: float
    change: Change | None
    """The one that is about to be made. None for the last moment."""
    changed: Files
    """Since the moment before."""


class History:
    def __init__(self, folder: str, enough_flag: str) -> None:
        self.moments: list[Moment] = []
        self.touched: set[str] = set()
        """The paths that may have changed since the last moment."""
        self._folder, self._enough_flag = os.path.realpath(folder), enough_flag
        self._copies = {ABSENT: ABSENT, FOLDER: FOLDER}
        """By their stamps, which a rename keeps."""

    def note(self, change: Change | None, still_open: Iterable[str]) -> None:
        if self.moments and self.moments[-1].change is None:
            return
        changed = {path: self._copy_of(path) for path in self.touched}
        self.moments.append(Moment(time.time(), None if os.path.exists(self._enough_flag) else change, changed))
        self.touched = set(still_open)

    def files_at(self, number: int) -> dict[str, str]:
        return {path: copy for moment in self.moments[: number + 1] for path, copy in moment.changed.items()}

    def half_of(self, copy: str) -> str:
        """Return a copy that ends halfway, as a file does that is being written."""
        copies.copy(copy, half := f"{copy}-half")
        os.truncate(half, os.path.getsize(half) // 2)
        return half

    def _copy_of(self, path: str) -> str:
        if (stamp := stamp_of(path)) not in self._copies:
            try:
                copies.copy(path, copy := os.path.join(self._folder, f"file-{len(self._copies)}"))
            except FileNotFoundError:  # Another rank has just renamed it.
                return ABSENT
            self._copies[stamp] = copy
        return self._copies[stamp]


def lay_out(files: Files) -> None:
    """Put the files in place, the oldest first: scripts choose a checkpoint by its time, or by its folder's."""
    for path in sorted(files, reverse=True):
        if stamp_of(path) not in (ABSENT, FOLDER):
            os.remove(path)
        elif files[path] != FOLDER and os.path.isdir(path) and not os.listdir(path):
            os.rmdir(path)
    for path in sorted(files, key=lambda path: os.lstat(files[path]).st_mtime if os.path.isabs(files[path]) else 0):
        if files[path] != ABSENT:
            os.makedirs(path if files[path] == FOLDER else os.path.dirname(path), exist_ok=True)
        if files[path] not in (ABSENT, FOLDER):
            shutil.copy2(files[path], path, follow_symlinks=False)
