"""Before each change to a file, keep what it would destroy, and note it in the undo log."""

import contextlib
import errno
import itertools
import os
import stat
import threading
from collections import defaultdict
from dataclasses import replace

from torchsan.findings import Outcome, Problem
from torchsan.rehearsal import appends, copies
from torchsan.rehearsal.changes import WRITING, Action, Change
from torchsan.rehearsal.history import History
from torchsan.rehearsal.in_progress import InProgress, has_open
from torchsan.rehearsal.registry import Registry
from torchsan.rehearsal.scope import Scope
from torchsan.rehearsal.undo_log import (
    ABSENT,
    FOLDER,
    Attributes,
    Entry,
    UndoLog,
    is_same_file,
    stamp_from,
    stamp_of,
    status_of,
)

OF_THE_CALLER = ("/dev/std", "/dev/fd/", "/proc/self/", "/proc/thread-self/")
"""These name files that the caller has open already. Here they would lead to ours."""
ELSEWHERE = "choose a --run-dir with room, best on the same file system, where originals need no copy"
OTHER_FILE = "give the rehearsal another output folder, or wait until that process has ended"


class Keeper:
    def __init__(self, log: UndoLog, scope: Scope, in_progress: InProgress) -> None:
        self.problems: dict[str, Problem] = {}
        """The first of each kind, by its fix."""
        self.sees_all = False
        """Whether the kernel announces the changes, so that none comes unheard."""
        self.history: History | None = None
        self._log, self._scope, self._in_progress = log, scope, in_progress
        self.lock = threading.RLock()
        self._registry = Registry()
        self._has_trained = False
        self._scratch: set[str] = set()
        self._renamed: set[str] = set()
        self._appended: set[str] = set()
        self._linked: defaultdict[int, set[str]] = defaultdict(set)
        """By inode, the paths at which we have met a file that has several."""
        self._originals: dict[tuple[int, int], Attributes] = {}
        """The user's files by device and inode, whatever names they have by now."""

    def before(self, change: Change) -> int:
        """Keep what the change would destroy. Return the error number with which it must be refused, or 0."""
        with self.lock:
            self._in_progress.calls.end(change.thread)
            try:
                return self._prepare(change)
            except OSError as error:
                path = _paths_of(change)[0]
                message = f"could not keep a copy of {path} ({error.strerror}), and so refused to change it"
                self._report(message, OTHER_FILE if error.errno == errno.EBUSY else ELSEWHERE)
                return error.errno or errno.EIO
            except Exception as error:
                self._report(f"failed on a change to {change.path}, and refused it: {error!r}", "please report this")
                return errno.EIO
            finally:
                self._in_progress.calls.release(change.thread)

    def settle(self, *, is_urgent: bool = False) -> None:
        """Stamp the files that the rehearsal is done with for now."""
        with self.lock:
            for path in self._in_progress.take_finished(is_urgent=is_urgent):
                self._stamp(self._log.entries[path])

    def settle_all(self) -> None:
        """Stamp every file, once the rehearsal's processes have ended."""
        with self.lock:
            while self._in_progress.files:
                self._stamp(self._log.entries[self._in_progress.files.popitem()[0]])

    def _stamp(self, entry: Entry) -> None:
        status = status_of(entry.path)
        entry.stamp = stamp_from(status)
        if status and _has_other_names(status):
            self._linked[status.st_ino].add(entry.path)
        is_log = status is not None and entry.path in self._appended and stat.S_ISREG(status.st_mode)
        entry.tail = appends.tail_of(entry.path, status.st_size) if status and is_log else None
        entry.is_done = entry.stamp == ABSENT and entry.before is None and entry.earlier_copy is None
        self._log.save(entry)

    def _prepare(self, change: Change) -> int:
        if change.path == self._scope.run.training_signal:
            self.end_preparation()
            return 0
        if change.path.startswith(self._scope.run.scratch_signal):
            self._note_scratch(change.path.removeprefix(self._scope.run.scratch_signal))
            return 0
        path, target = _paths_of(change)
        while self._in_progress.calls.wait_for_conflicts(change, path, target):
            path, target = _paths_of(change)
        if change.action in (Action.REMOVE, Action.RENAME) and self._scope.is_needed(path):
            message = f"the command tried to remove {path}, which the run directory needs, and was refused"
            self._report(message, "choose a --run-dir outside the folders that the command clears")
            return errno.EPERM
        if not (self._scope.covers(path) or self._scope.covers(target)):
            return 0
        if self.history and self._has_trained and change.action != Action.ATTRIBUTES and not change.flags & os.O_APPEND:
            self.history.note(change, self._in_progress.files.keys() - self._scratch)
        self.settle()
        self._in_progress.calls.begin(change, path, target)
        status = status_of(path)
        match change.action:
            case Action.WRITE if change.flags & WRITING:
                (self._appended.add if change.flags & os.O_APPEND else self._appended.discard)(path)
                self._write(path, status, change)
            case Action.CREATE if status is None:
                self._claim(path, change)
            case Action.ATTRIBUTES if status:
                self._claim(path, change)
                if _has_other_names(status) and _identity(status) in self._originals and self._is_far(status):
                    self._shield(path, status, change)  # The other names could be out of our reach by the end.
                self._claim_other_names(status, change)
            case Action.REMOVE if status:
                self._claim(path, change, keeps_content=True)
            case Action.LINK if status_of(target) is None:
                if status:  # The file can be changed through the new name.
                    self._claim(path, change)
                    self._linked[status.st_ino].add(path)
                self._claim(target, change)
            case Action.RENAME if status:
                self._rename(path, target, change)
        return 0

    def end_preparation(self, *, is_complete: bool = True) -> None:
        """Choose the new files that stay, unless they change again. They must be finished, and true of what is left.

        Of a preparation that was cut short, only a file that got its name by a rename is known to be whole.
        """
        if self._has_trained:
            return
        self._has_trained = True
        self.settle(is_urgent=True)
        entries = list(self._log.entries.values())
        # A marker that says "done" must not outlive the edit that it speaks of.
        edited = {
            os.path.dirname(one.path) for one in entries if one.before and not one.was_folder and one.stamp is not None
        }
        subfolders = edited - {self._scope.working_directory}
        for entry in [entry for entry in entries if entry.may_stay]:
            is_marker = bool(edited) and (status := status_of(entry.path)) is not None and not status.st_size
            is_beside_edit = os.path.dirname(entry.path) in subfolders
            if (is_complete or entry.path in self._renamed) and not (is_marker or is_beside_edit):
                entry.prepared = entry.stamp
            entry.may_stay = entry.prepared is not None
            self._log.save(entry)

    def _note_scratch(self, path: str) -> None:
        self._scratch.add(path)
        if entry := self._log.entries.get(path):
            self._log.save(replace(entry, may_stay=False))

    def _write(self, path: str, status: os.stat_result | None, change: Change) -> None:
        if status is None:
            if change.flags & os.O_CREAT:
                self._claim(path, change)
            return
        is_exclusive = change.flags & os.O_CREAT and change.flags & os.O_EXCL
        if is_exclusive or not stat.S_ISREG(status.st_mode) or not os.access(path, os.W_OK):
            return  # The call will fail, or is not about a file's content.
        if change.flags & (WRITING ^ os.O_CREAT):
            self._claim(path, change)
            if _identity(status) in self._originals:
                self._shield(path, status, change)
            self._claim_other_names(status, change)

    def _claim_other_names(self, status: os.stat_result, change: Change) -> None:
        """Claim a file's other hard links, whose stamps change with it."""
        if _has_other_names(status):
            for entry in list(filter(None, map(self._log.entries.get, self._linked[status.st_ino]))):
                if (entry.stamp or "").startswith(f"{status.st_ino} ") and entry.stamp == stamp_of(entry.path):
                    self._claim(entry.path, change)

    def _shield(self, path: str, status: os.stat_result, change: Change) -> None:
        """Keep a write away from the content of a file of the user's.

        The original is best left as it is, with a private copy in its place: its other names, and a job that has it
        open, then see nothing of the rehearsal. But locks, databases and the script's own readers need the very file.
        """
        original, is_original_here = self._log.original_of(path), self._log.entries[path].before is not None
        is_shared = status.st_nlink > 1 + is_same_file(original, status)
        if is_shared or not (change.flags & os.O_RDWR or has_open(change.thread, path)):
            self._keep_content(path)
            if is_shared or is_same_file(original, status):
                try:
                    copies.copy(path, path, is_empty=bool(change.flags & os.O_TRUNC))
                    return
                except OSError:  # As in a folder that takes no new file.
                    if is_shared:
                        raise
        if is_original_here and (status_of(original) is None or is_same_file(original, status)):
            if status.st_size:  # An empty one is a lock, and is meant to be shared.
                self._refuse_if_in_use(path)
            copies.copy(path, original)
        del self._originals[_identity(status)]

    def _rename(self, old: str, new: str, change: Change) -> None:
        """Note a rename. Each path in a folder counts as removed, and as created under the new name."""
        for rest in sorted({"", *_contents(old), *_contents(new)}):
            source = self._claim(old + rest, change, keeps_content=True)
            moved = self._claim(new + rest, change, keeps_content=True)
            self._appended.discard(new + rest)
            if not self._has_trained:
                self._renamed.add(new + rest)
            if moved and moved.may_stay and source and self._is_users(source):
                moved.may_stay = False
                self._log.save(moved)

    def _is_far(self, status: os.stat_result) -> bool:
        """Whether the file lies on another file system than the run directory."""
        return status.st_dev != os.stat(self._log.folder).st_dev

    def _is_users(self, entry: Entry) -> bool:
        status = status_of(entry.path)
        return status is not None and _identity(status) in self._originals

    def _claim(self, path: str, change: Change, *, keeps_content: bool = False) -> Entry | None:
        """Note that the rehearsal is about to change the path."""
        status = status_of(path)
        is_special = status and stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
        entry = self._log.entries.get(path)
        if not self._scope.covers(path) or (is_special and entry is None):
            return None
        self._log.note_folder(os.path.dirname(path))
        if entry is not None:
            appends.move_to_original(self._log, entry)
        if entry is None or (status and entry.stamp not in (None, stamp_of(path))):  # Another process has written it.
            entry = self._new_entry(path, status, entry)
            self._log.save(entry)
        elif entry.stamp is not None:
            entry.stamp = None
            self._log.save(entry)
        self._in_progress.add(path, change)
        if self.history and path not in self._scratch and "__pycache__" not in path:
            self.history.touched.add(path)
        if keeps_content:
            self._keep_content(path)
        return entry

    def _new_entry(self, path: str, status: os.stat_result | None, previous: Entry | None) -> Entry:
        others = self._registry.logs(besides=self._scope.run.node)
        self._adopt_folders(path, others)
        for other in others:
            if (theirs := other.entries.get(path)) and theirs.stamp in (None, stamp_of(path)):
                return self._adopted(theirs, other, previous)
        earlier_copy = (self._set_aside(path) or previous.earlier_copy) if previous else None
        if status is None or (not self.sees_all and previous is None and self._came_unheard(path, status)):
            return Entry(path, None, may_stay=not (self._has_trained or path in self._scratch or "__pycache__" in path))
        known = self._originals.get(_identity(status)) if _has_other_names(status) and previous is None else None
        before = self._originals[_identity(status)] = known or Attributes.of(status)
        return Entry(path, before, earlier_copy=earlier_copy)

    def _adopted(self, theirs: Entry, other: UndoLog, previous: Entry | None) -> Entry:
        """Take over a file that another rehearsal or node has changed. Whichever writes it last must undo it."""
        path, original, ours = theirs.path, other.original_of(theirs.path), self._log.original_of(theirs.path)
        if status_of(ours):
            copies.discard(ours)
        if status_of(original) and not theirs.was_folder and not copies.link(original, ours):
            copies.copy(original, ours)
        if theirs.before and (status := status_of(path)) and (is_same_file(ours, status) or status_of(ours) is None):
            self._originals[_identity(status)] = theirs.before
        return replace(theirs, stamp=None, earlier_copy=previous.earlier_copy if previous else None)

    def _adopt_folders(self, path: str, others: list[UndoLog]) -> None:
        while others and (path := os.path.dirname(path)) != os.path.dirname(path):
            if path not in self._log.entries:
                for theirs in filter(None, (other.entries.get(path) for other in others)):
                    if theirs.before is None:
                        self._log.save(Entry(path, None, stamp_of(path)))

    def _came_unheard(self, path: str, status: os.stat_result) -> bool:
        """Whether native code of the rehearsal has made this file: it lies in a new folder, or is new and temporary."""
        folders = itertools.accumulate(path.split(os.sep)[:-1], lambda start, name: start + os.sep + name)
        is_in_new_folder = any((entry := self._log.entries.get(folder)) and not entry.before for folder in folders)
        return is_in_new_folder or self._scope.is_new_temporary(path, status)

    def _set_aside(self, path: str) -> str | None:
        """Make way for a newer original."""
        original = self._log.original_of(path)
        if stamp_of(original) in (ABSENT, FOLDER):
            return None
        free = next(name for number in itertools.count(1) if not os.path.lexists(name := f"{original}.~{number}~"))
        os.rename(original, free)
        return os.path.relpath(free, self._log.folder)

    def _keep_content(self, path: str) -> None:
        entry, original = self._log.entries[path], self._log.original_of(path)
        if entry.before and not entry.was_folder and self._is_users(entry) and status_of(original) is None:
            with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                if not copies.link(path, original):
                    self._refuse_if_in_use(path)
                    copies.copy(path, original)

    def _refuse_if_in_use(self, path: str) -> None:
        """Refuse the change if another job writes the file: putting a copy back would lose what it has written."""
        if self._log.owner and not self._log.owner.keeps_files and self._in_progress.is_written_by_others(path):
            raise OSError(errno.EBUSY, "another process is writing to it")

    def _report(self, message: str, fix: str) -> None:
        self.problems.setdefault(fix, Problem(Outcome.INTERNAL_ERROR, message, fix))


def _paths_of(change: Change) -> tuple[str, str]:
    follows = change.action in (Action.WRITE, Action.ATTRIBUTES) and not change.flags & (os.O_NOFOLLOW | os.O_EXCL)
    return _resolved(change.path, follows), _resolved(change.target, follows=False)


def _resolved(path: str, follows: bool) -> str:
    """Resolve symbolic links. The last name stays unless the call follows it: removing a link spares its target."""
    if not os.path.isabs(path) or path.startswith(OF_THE_CALLER):
        return ""
    folder, name = os.path.split(path.rstrip(os.sep) or os.sep)
    if follows or name in (os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), name)


def _contents(path: str) -> list[str]:
    """The paths inside a folder, each less the folder's own."""
    walk = () if os.path.islink(path) else os.walk(path)
    return [os.path.join(folder, name)[len(path) :] for folder, folders, files in walk for name in folders + files]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _has_other_names(status: os.stat_result) -> bool:
    return status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
