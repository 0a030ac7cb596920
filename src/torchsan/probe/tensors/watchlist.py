"""The storages that checks follow. Only operators that touch one are published, so an empty list costs nothing."""

import weakref
from collections.abc import Callable
from typing import Any

EVERYTHING = 0
"""While this key is on the list, all operators are published."""


class Entry(weakref.ref[Any]):
    __slots__ = ("key", "notes", "on_free")
    key: int
    notes: dict[object, Any]
    """What each follower has noted on the storage."""
    on_free: Callable[[], object] | None


class Watchlist(dict[int, Any]):
    """An `Entry` for the id of each storage, for as long as that lives."""

    def note_on(self, storage: Any, follower: object) -> Any:
        entry = self.get(id(storage))
        return entry and entry.notes.get(follower)

    def add(self, storage: Any, follower: object, note: object, on_free: Callable[[], object] | None = None) -> None:
        if (entry := self.get(id(storage))) is None:
            entry = self[id(storage)] = Entry(storage, self._freed)
            entry.key, entry.notes, entry.on_free = id(storage), {}, None
        entry.notes[follower], entry.on_free = note, on_free or entry.on_free

    def drop(self, storage: Any, follower: object) -> None:
        if (entry := self.get(id(storage))) and entry.notes.pop(follower, None) and not entry.notes:
            self.pop(entry.key, None)

    def notes_of(self, follower: object) -> list[tuple[Any, Any]]:
        return [(entry(), note) for entry in list(self.values()) if entry and (note := entry.notes.get(follower))]

    def _freed(self, entry: Entry) -> None:
        if self.pop(entry.key, None) and entry.on_free:
            entry.on_free()
