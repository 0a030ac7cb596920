"""Keep the lines that a job appends to a log after the rehearsal has appended its own."""

import contextlib
import os
import shutil
import zlib

from torchsan.rehearsal import copies
from torchsan.rehearsal.undo_log import Attributes, Entry, UndoLog, stamp_of, status_of

TAIL_BYTES = 4096


def tail_of(path: str, size: int) -> int | None:
    """A checksum of the bytes just before this offset."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(size - TAIL_BYTES, 0))
        return zlib.crc32(file.read(min(size, TAIL_BYTES)))
    return None


def move_to_original(log: UndoLog, entry: Entry) -> None:
    """If the file has only grown since its stamp, add the growth to the original. The file is then ours again."""
    status, original = status_of(entry.path), log.original_of(entry.path)
    if entry.tail is None or not entry.stamp or status is None:
        return
    inode, size, _ = map(int, entry.stamp.split())
    has_grown = status.st_ino == inode and status.st_size > size > 0 and tail_of(entry.path, size) == entry.tail
    kept = status_of(original)
    if not has_grown or (kept is None) != (entry.before is None) or (kept and os.path.samestat(kept, status)):
        return
    with contextlib.suppress(OSError), open(entry.path, "rb") as file:
        if kept is None:
            copies.copy(entry.path, original, is_empty=True)
        with open(original, "ab") as target:
            file.seek(size)
            shutil.copyfileobj(file, target)
        entry.before, entry.may_stay = entry.before or Attributes.of(os.stat(original)), False
        entry.stamp, entry.tail = stamp_of(entry.path), tail_of(entry.path, file.tell())
        log.save(entry)
