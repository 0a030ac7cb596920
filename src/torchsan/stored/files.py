"""Open stored files without following links, and within limits of size."""

import contextlib
import io
import json
import os
import stat
from typing import Any

PRIVATE_MODE = 0o600 | 1 << 20
"""`open` ignores the high bit. By it, a rehearsal's filter lets our own logs be written without delay."""


class Unreadable(Exception):
    """The directory is not a run, recording or capsule that this version can read."""


class Missing(Unreadable):
    """The file does not exist."""


def open_stored(path: str, most_bytes: int) -> io.BufferedReader:
    """Open a regular file. A link could lead out of the directory, and a pipe could block for ever."""
    _refuse_link(os.path.dirname(path))
    _refuse_link(path)
    try:
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable(f"{path} is not a regular file")
        if status.st_size > most_bytes:
            raise Unreadable(f"{path} is larger than the limit of {most_bytes:,} bytes")
        return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Missing(f"cannot read {path}: {error.strerror}") from error
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def create_private(path: str, flags: int = 0) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, PRIVATE_MODE)


def names_in(folder: str) -> list[str]:
    _refuse_link(folder)
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def load_json(text: bytes) -> Any:
    """Decode JSON whose integers fit 64 bits. Unlike msgspec, `json` takes NaN, Infinity and lone surrogates."""
    return json.loads(text, parse_int=_bounded)


def _bounded(digits: str) -> int:
    if abs(number := int(digits)) >= 1 << 64:
        raise ValueError("an integer is out of range")
    return number


def _refuse_link(path: str) -> None:
    if os.path.islink(path):
        raise Unreadable(f"{path} is a symbolic link, which torchsan does not follow")


def raise_flag(path: str) -> None:
    """Create an empty file that tells other processes something, if the disk takes it."""
    with contextlib.suppress(OSError):
        os.close(create_private(path))
