"""See each write, rename, link and removal that Python is about to make."""

import fcntl
import os
import sys
from collections.abc import Callable
from typing import Any

from torchsan.events import EventWriter, RunDirectory
from torchsan.rehearsal.vault import Vault

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class FileGuard:
    def __init__(self, run: RunDirectory, log: EventWriter) -> None:
        self._vault = Vault(run, log)
        self._logs = run.events, run.ranks

    def install(self) -> None:
        """An audit hook sees `open`, `os`, `pathlib` and `shutil` alike, however they were imported."""
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.truncate": lambda path, length: self.before_write(path),
            "os.remove": self._on_remove,
            "os.rename": self._on_rename,
            "os.symlink": lambda target, path, folder: self._vault.protect(_entry(path, folder)),
        }

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*args)

        sys.addaudithook(hook)

    def before_write(self, path: object) -> None:
        """Also for native writers, which raise no audit event. Descriptors and buffers are passed over."""
        if isinstance(path, str | bytes | os.PathLike):
            self._vault.protect(os.path.realpath(os.fsdecode(path)))

    def _on_open(self, path: object, mode: str | None, flags: int) -> None:
        # Resolving a path is slow, and a rank writes its log at every collective.
        if flags & WRITING and not (type(path) is str and os.path.dirname(path) in self._logs):
            self.before_write(path)

    def _on_remove(self, path: AnyPath, folder: int | None) -> None:
        self._vault.protect(_entry(path, folder), will_be_unlinked=True)

    def _on_rename(
        self, source: AnyPath, target: AnyPath, source_folder: int | None, target_folder: int | None
    ) -> None:
        old, new = _entry(source, source_folder), _entry(target, target_folder)
        inside = [""]
        if os.path.isdir(old) and not os.path.islink(old):
            inside = [os.path.join(folder, name)[len(old) :] for folder, _, names in os.walk(old) for name in names]
        for rest in inside:
            self._vault.protect(old + rest)
            self._vault.protect(new + rest)


def _entry(path: AnyPath, folder: int | None) -> str:
    """The directory entry itself: removing a symbolic link does not touch what it points to."""
    name = os.fsdecode(path).rstrip(os.sep)
    if folder is not None and folder >= 0:
        name = os.path.join(_path_of(folder), name)
    parent, last = os.path.split(name)
    return os.path.join(os.path.realpath(parent), last)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")
