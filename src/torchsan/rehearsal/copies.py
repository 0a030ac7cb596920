"""Copy, link and move files so that a kill at any moment leaves the destination whole or untouched."""

import contextlib
import errno
import os
import shutil
import zlib


def link(source: str, destination: str) -> bool:
    """Try a hard link, which costs neither time nor room, but cannot cross file systems."""
    _make_room(destination)
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        return False
    return True


def copy(source: str, destination: str, *, is_empty: bool = False) -> None:
    """Copy a file with its permissions, its times and if possible its owner."""
    _make_room(destination)
    draft = draft_of(destination)
    try:
        if is_empty:
            os.close(os.open(draft, os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600))
        else:
            shutil.copyfile(source, draft, follow_symlinks=False)
        status = os.lstat(source)
        with contextlib.suppress(OSError):
            os.lchown(draft, status.st_uid, status.st_gid)
        with contextlib.suppress(OSError):
            shutil.copystat(source, draft, follow_symlinks=False)
        os.replace(draft, destination)
    finally:
        discard(draft)


def draft_of(destination: str) -> str:
    """Return the path at which a copy is first written. The name is fixed, so it can be found after a kill."""
    folder, name = os.path.split(destination)
    return os.path.join(folder, f".torchsan-{zlib.crc32(os.fsencode(name)):08x}")


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def move(source: str, destination: str) -> None:
    _make_room(destination)
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(source, destination)
    with contextlib.suppress(FileNotFoundError):  # A rename does nothing where both names are links to one file.
        os.remove(source)


def _make_room(destination: str) -> None:
    folder = os.path.dirname(destination)
    if os.path.realpath(folder) != folder:
        raise OSError(errno.ELOOP, "a folder on its path is a symbolic link")
    os.makedirs(folder, exist_ok=True)
