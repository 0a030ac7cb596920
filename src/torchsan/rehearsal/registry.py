"""The user's rehearsals whose files are not undone yet, so that one can find another."""

import contextlib
import os

from torchsan.rehearsal.undo_log import UndoLog
from torchsan.runlog.layout import state_folder


class Registry:
    """A folder with a symbolic link to each undo log."""

    def __init__(self) -> None:
        self._folder = os.path.join(state_folder(), "rehearsals")
        self._logs: dict[str, UndoLog] = {}

    def add(self, log: UndoLog) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            os.symlink(log.folder, self._link_to(log))

    def remove(self, log: UndoLog) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._link_to(log))

    def logs(self, *, besides: str = "") -> list[UndoLog]:
        """Read the registered undo logs, the newest first, leaving out the given node's."""
        known, self._logs = self._logs, {}
        for node in set(os.listdir(self._folder) if os.path.isdir(self._folder) else ()) - {besides}:
            with contextlib.suppress(OSError, TypeError, ValueError):
                if not os.path.exists(link := os.path.join(self._folder, node)):  # Its run directory is gone.
                    os.remove(link)
                elif (log := (known.get(node) or UndoLog(os.readlink(link))).read_new()).owner:
                    self._logs[node] = log
        return sorted(self._logs.values(), key=lambda log: -log.owner.started if log.owner else 0)

    def _link_to(self, log: UndoLog) -> str:
        assert log.owner is not None
        return os.path.join(self._folder, log.owner.node)
