"""Open what a directory of ours holds. It may be damaged, or come from someone else."""

import io
import os
import stat

PRIVATE_MODE = 0o600 | 1 << 20
"""`open` ignores the high bit. By it, a rehearsal's filter lets our own logs be written without delay."""


class UnreadableRun(Exception):
    """The directory is not a run that this version can read."""


def open_stored(path: str, most_bytes: int) -> io.BufferedReader:
    """A link could lead out of the directory, and a pipe could block for ever."""
    for part in os.path.dirname(path), path:
        if os.path.islink(part):
            raise UnreadableRun(f"{part} is a symbolic link, which torchsan does not follow")
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size <= most_bytes:
        return open(descriptor, "rb")
    os.close(descriptor)
    trouble = f"larger than the limit of {most_bytes:,} bytes" if stat.S_ISREG(status.st_mode) else "not a regular file"
    raise UnreadableRun(f"{path} is {trouble}")


def create_private(path: str, flags: int = 0) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flags, PRIVATE_MODE)


def names_in(folder: str) -> list[str]:
    if os.path.islink(folder):
        raise UnreadableRun(f"{folder} is a symbolic link, which torchsan does not follow")
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []
