"""Put the user's files back as they were. It can be interrupted at any point, and done again."""

import contextlib
import filecmp
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchsan.findings import FileChange, FileState
from torchsan.rehearsal import appends, copies
from torchsan.rehearsal.undo_log import ABSENT, FOLDER, Attributes, Entry, UndoLog, is_same_file, stamp_of, status_of


def changes_in(log: UndoLog, is_wanted: Callable[[Entry], bool] = bool) -> Iterator[FileChange]:
    """Return the log's changes as they stand, with nothing undone."""
    for entry in filter(is_wanted, log.entries.values()):
        if change := _change(log, entry):
            yield change


def undo(log: UndoLog, *, with_prepared: bool = False, keeps_written: bool = True) -> list[FileChange]:
    """Put the files back, and return what became of each. Every entry must have its stamp."""
    entries = sorted(log.entries.values(), key=lambda entry: entry.path.split(os.sep))
    for entry in entries:
        _unlock(entry)
        appends.move_to_original(log, entry)
    changes = {change.path: change for change in changes_in(log)}
    staying = {entry.path: state for entry in entries if (state := _why_it_stays(log, entry, with_prepared))}
    entries = [entry for entry in entries if entry.path not in staying]
    written, failed = set(), {}
    take_away = functools.partial(_take_away, is_kept=keeps_written)
    for step, order in (take_away, entries[::-1]), (_put_back, entries), (_reset_attributes, entries[::-1]):
        for entry in order:
            try:
                if entry.path not in failed and step(log, entry):
                    written.add(entry.path)
            except OSError as error:
                failed[entry.path] = error.strerror or str(error)
    for entry in entries:
        if entry.path not in failed and not (entry.before is None and stamp_of(entry.path) == FOLDER):
            log.save(replace(entry, is_done=True))
    restored = {entry.path for entry in entries}
    for folder, modified in log.folder_times.items():
        _reset_folder_time(log, folder, modified, restored)
    _remove_empty_folders(os.path.join(log.folder, "originals"))
    earlier = {entry.path: os.path.join(log.folder, entry.earlier_copy) for entry in entries if entry.earlier_copy}

    def outcome(change: FileChange) -> FileChange:
        path = change.path
        if path in staying:
            return replace(change, state=staying[path])
        change = replace(change, written=log.written_copy_of(path) if path in written else None)
        if path in failed:
            return replace(change, state=FileState.NOT_UNDONE, reason=failed[path])
        reason = "no room in the run directory" if keeps_written and change.exists and path not in written else None
        return replace(change, state=FileState.UNDONE, original=earlier.get(path), reason=reason)

    unlisted = (FileChange(path, os.path.lexists(path), None, "changed") for path in failed if path not in changes)
    return [outcome(change) for change in (*changes.values(), *unlisted)]


def _change(log: UndoLog, entry: Entry) -> FileChange | None:
    """Describe an entry's change. Return None for folders, compiled modules, and files that hold what they held."""
    exists, original = stamp_of(entry.path) not in (ABSENT, FOLDER), _original(log, entry)
    if "__pycache__" in entry.path.split(os.sep):
        return None
    if entry.before is None or entry.was_folder:
        return FileChange(entry.path, True, None, "created") if exists else None
    if original is None or _is_as_before(log, entry):
        return None
    return FileChange(entry.path, exists, original, "changed" if exists else "deleted")


def _why_it_stays(log: UndoLog, entry: Entry, with_prepared: bool) -> FileState | None:
    stamp = stamp_of(entry.path)
    if stamp not in (entry.stamp, ABSENT) and not _is_as_before(log, entry):
        return FileState.CHANGED_BY_OTHERS
    is_prepared = entry.may_stay and entry.prepared == stamp and stamp not in (ABSENT, FOLDER)
    return FileState.PREPARED if is_prepared and not with_prepared and not _is_in_the_way(log, entry.path) else None


def _is_in_the_way(log: UndoLog, path: str) -> bool:
    """Whether the path lies in a folder that has taken the place of a file."""
    while (path := os.path.dirname(path)) != os.path.dirname(path):
        if (entry := log.entries.get(path)) and entry.before and not entry.was_folder:
            return True
    return False


def _original(log: UndoLog, entry: Entry) -> str | None:
    original = log.original_of(entry.path)
    return original if entry.before and not entry.was_folder and status_of(original) else None


def _is_as_before(log: UndoLog, entry: Entry) -> bool:
    """Whether the file has its old content. One with no copy had only attributes changed, or is back already."""
    status, original = status_of(entry.path), _original(log, entry)
    if status is None or entry.before is None or stat.S_IFMT(status.st_mode) != stat.S_IFMT(entry.before.mode):
        return False
    if original is None or is_same_file(original, status):
        return True
    try:
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(entry.path) == os.readlink(original)
        filecmp.clear_cache()
        return filecmp.cmp(entry.path, original, shallow=False)
    except OSError:
        return False


def _unlock(entry: Entry) -> None:
    """Restore our permission to change a folder, which the rehearsal may have taken away."""
    if stamp_of(entry.path) == FOLDER and not os.access(entry.path, os.R_OK | os.W_OK | os.X_OK):
        with contextlib.suppress(OSError):
            os.chmod(entry.path, os.stat(entry.path).st_mode | stat.S_IRWXU)


def _take_away(log: UndoLog, entry: Entry, *, is_kept: bool) -> bool:
    """Move the rehearsal's version into the run directory, or drop it if there is no room. Return whether it moved."""
    copies.discard(copies.draft_of(entry.path))
    status = status_of(entry.path)
    if status is None or _is_as_before(log, entry):
        return False
    if stat.S_ISDIR(status.st_mode):
        if not os.listdir(entry.path):
            os.rmdir(entry.path)
        return False
    is_in_place = _is_written_in_place(log, entry)
    with contextlib.suppress(OSError):
        if is_kept and (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            (copies.copy if is_in_place else copies.move)(entry.path, log.written_copy_of(entry.path))
            return True
    if not is_in_place:
        os.remove(entry.path)
    return False


def _is_written_in_place(log: UndoLog, entry: Entry) -> bool:
    status, before, original = status_of(entry.path), entry.before, _original(log, entry)
    if status is None or before is None or original is None or is_same_file(original, status):
        return False
    return stat.S_ISREG(status.st_mode) and stat.S_ISREG(before.mode) and status.st_ino == before.inode


def _put_back(log: UndoLog, entry: Entry) -> None:
    if entry.was_folder:
        os.makedirs(entry.path, exist_ok=True)
    elif original := _original(log, entry):
        if not _is_written_in_place(log, entry):
            copies.move(original, entry.path)
        elif not _is_as_before(log, entry):
            log.save(replace(entry, stamp=None))  # If we are killed now, the half-written file is still ours.
            if not os.access(entry.path, os.W_OK):
                os.chmod(entry.path, stat.S_IRUSR | stat.S_IWUSR)
            shutil.copyfile(original, entry.path)
        copies.discard(original)


def _reset_attributes(_: UndoLog, entry: Entry) -> None:
    if (before := entry.before) is None or (status := status_of(entry.path)) is None:
        return
    now = Attributes.of(status)
    if (now.owner, now.group) != (before.owner, before.group):
        with contextlib.suppress(PermissionError):
            os.lchown(entry.path, before.owner, before.group)
    if now.mode != before.mode and not stat.S_ISLNK(now.mode):
        os.chmod(entry.path, stat.S_IMODE(before.mode))
    if now.modified != before.modified and now.size == before.size:  # Else a job that has it open has added to it.
        with contextlib.suppress(PermissionError):
            os.utime(entry.path, ns=(status.st_atime_ns, before.modified), follow_symlinks=False)


def _reset_folder_time(log: UndoLog, folder: str, modified: int, restored: set[str]) -> None:
    """Restore a folder's time, unless something new stays in it. Scripts pick the newest run by that time."""
    assert log.owner is not None
    with contextlib.suppress(OSError):
        if (status := status_of(folder)) and stat.S_ISDIR(status.st_mode) and status.st_mtime_ns != modified:
            others = (
                one for one in os.scandir(folder) if one.path not in restored and one.path not in log.folder_times
            )
            if all(one.stat(follow_symlinks=False).st_mtime < log.owner.started for one in others):
                os.utime(folder, ns=(status.st_atime_ns, modified))


def _remove_empty_folders(top: str) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
