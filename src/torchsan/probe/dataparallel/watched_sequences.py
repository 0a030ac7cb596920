"""A list or tuple that notes how far it has been read.

DataParallel hands each replica such an argument whole. A replica that reads just as many entries as it has samples,
from the start, has paired its samples with the first replica's entries.
"""

import ast
from collections.abc import Iterator
from typing import Any

from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, user_caller


class WatchedSequence:
    entries_read = 0
    was_exhausted = False
    read_at: Site | None = None

    def __iter__(self) -> Iterator[Any]:
        self.read_at = user_caller() or self.read_at
        return self._counting(super().__iter__())  # type: ignore[misc]

    def _counting(self, entries: Iterator[Any]) -> Iterator[Any]:
        for count, entry in enumerate(entries, 1):
            self.entries_read = max(self.entries_read, count)
            yield entry
        self.was_exhausted = True

    def __getitem__(self, index: Any) -> Any:
        site = user_caller()
        if site and not _has_literal_index(site):
            stop = index.stop if isinstance(index, slice) else index + 1 if isinstance(index, int) else None
            self.was_exhausted |= not isinstance(stop, int)
            self.entries_read = max(self.entries_read, stop if isinstance(stop, int) else 0)
            self.read_at = site
        return super().__getitem__(index)  # type: ignore[misc]


class WatchedList(WatchedSequence, list[Any]):
    pass


class WatchedTuple(WatchedSequence, tuple[Any, ...]):
    pass


WATCHED: dict[type, Any] = {list: WatchedList, tuple: WatchedTuple}


def _has_literal_index(site: Site) -> bool:
    subscript = source.enclosing(site, ast.Subscript)
    return subscript is not None and not any(isinstance(node, ast.Name) for node in ast.walk(subscript.slice))
