"""Choose the save to restart from, and the points inside it at which a kill would do most harm."""

import os
from dataclasses import dataclass

from torchsan.findings import Label
from torchsan.rehearsal.changes import Action
from torchsan.rehearsal.history import Files, History
from torchsan.rehearsal.undo_log import ABSENT, FOLDER
from torchsan.supervisor.resume.traces import Trace
from torchsan.tracing.resume.records import SIGNAL_STEP, Mark


@dataclass
class Kill:
    files: Files
    when: str
    where: Label | None


def choose_save(job: Trace, *, is_on_notice: bool) -> Mark | None:
    """Prefer a save that steps follow, that holds the optimizer, from inside an epoch, and with one before it."""
    steps, saves = job.ranks[0], sorted((mark for mark in job.marks if mark.kind == "save"), key=lambda mark: mark.step)
    if is_on_notice:
        return next((save for save in saves if save.step >= SIGNAL_STEP), None)
    full = sorted({save.step for save in saves if save.is_full})[:2] or sorted({save.step for save in saves})[:6]

    def merit(save: Mark) -> tuple[int, ...]:
        epochs = [batch.epoch for step in steps[save.step - 1 : save.step + 1] for batch in step.batches]
        return save.step < len(steps), len(epochs) > 1 and len(set(epochs)) == 1, save.step, save.is_full

    return max((save for save in saves if save.step in full), key=merit, default=None)


class Checkpoint:
    """The files of one save: all ranks' changes between two steps."""

    def __init__(self, job: Trace, save: Mark, history: History) -> None:
        self._history, self._marks = history, [mark for mark in job.marks if mark.step == save.step]
        saves = [mark for mark in self._marks if mark.kind == "save"]
        began, ended = min(mark.began for mark in saves), max(mark.ended for mark in saves)
        times = [moment.time for moment in history.moments[:-1]]
        self._first, self._last = (sum(time < limit for time in times) for limit in (began, ended))
        self._before, self.files = history.files_at(self._first), history.files_at(self._last)
        written = {mark.path for mark in self._marks if mark.kind == "write"}
        changed = [path for path, copy in self.files.items() if _is_file(copy) and copy != self._before.get(path)]
        self._new = [
            path for path in changed if any((path + os.sep).startswith(each + os.sep) for each in written)
        ] or changed

    @property
    def path(self) -> str:
        """The file that was saved, or the folder if the checkpoint has several parts."""
        sizes = {path: os.lstat(self.files[path]).st_size for path in self._new}
        folder = os.path.commonpath([*sizes] or [os.getcwd()])
        large = [path for path, size in sizes.items() if size > 0.98 * max(sizes.values())]
        has_parts = len(large) < len(sizes) and os.path.dirname(large[0]) != os.getcwd()
        if has_parts and os.path.dirname(large[0]) != folder:  # A log has changed too.
            folder = os.path.dirname(large[0])
        return folder if has_parts or not large else min(large, key=lambda path: os.lstat(self.files[path]).st_mtime)

    @property
    def has_new_name(self) -> bool:
        return self._before.get(self.path, ABSENT) == ABSENT

    def kills(self) -> list[Kill]:
        """Return at most two points: where old and new files are mixed, and where one is half written or gone."""
        mixed, torn = [], []
        for number in range(self._first, self._last):
            change, after = self._history.moments[number].change, self._history.files_at(number + 1)
            path = os.path.realpath(change.target or change.path) if change else ""
            where = next((mark.where for mark in self._marks if mark.path == path), None)
            name, is_new = os.path.relpath(path or "."), [after.get(each) == self.files[each] for each in self._new]
            if change and change.action == Action.WRITE and path in self._new and _is_file(after.get(path, ABSENT)):
                half = self._history.half_of(after[path])
                torn.append((os.lstat(half).st_size, Kill(after | {path: half}, f"while `{name}` is written", where)))
            elif (
                change
                and change.action in (Action.REMOVE, Action.RENAME)
                and not any(is_new)
                and (gone := [each for each, copy in self._before.items() if _is_file(copy) and after[each] == ABSENT])
            ):
                torn.append((1 << 62, Kill(after, f"once `{os.path.relpath(gone[0])}` is gone", where)))
            stale = [
                each
                for each, new in zip(self._new, is_new, strict=True)
                if not new and _is_file(self._before.get(each, ABSENT))
            ]
            if path in self._new and stale and any(is_new) and path not in stale:
                mixed.append(Kill(after, f"between `{name}` and `{os.path.relpath(stale[0])}`", where))
        return [*mixed[:1], *[max(torn, key=lambda each: each[0])[1] for _ in torn[:1]]]


def _is_file(copy: str) -> bool:
    return copy not in (ABSENT, FOLDER)
