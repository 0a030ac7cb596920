"""Keep what a file held before the run first touched it."""

import contextlib
import fcntl
import os
import stat
import sys

from torchsan.events import EventWriter, Kind, RunDirectory, UnreadableRun

NOT_FILES = ("/dev/", "/proc/", "/sys/")


class Vault:
    def __init__(self, run: RunDirectory, log: EventWriter) -> None:
        self._run = run
        self._log = log
        try:
            self._started = run.started()
        except UnreadableRun:  # Then no copy can be kept either, and `protect` says so.
            self._started = 0.0
        self._ours = tuple(part + os.sep for part in (*run.parts, sys.pycache_prefix) if part)
        self._scratch = os.path.realpath(os.environ.get("TMPDIR") or "/tmp") + os.sep
        self._home = os.getcwd() + os.sep
        self._handled: set[str] = set()

    def protect(self, path: str, *, will_be_unlinked: bool = False) -> None:
        """Call before changing the file at a resolved path. Raises OSError if its content cannot be kept."""
        if path in self._handled or path.startswith(self._ours) or f"{os.sep}__pycache__{os.sep}" in path:
            return
        if path.startswith(NOT_FILES) and not path.startswith("/dev/shm/"):
            return
        import hashlib

        # Ranks race for one checkpoint. The lock makes the others wait until the first has its copy.
        marker = os.path.join(self._run.touched, hashlib.sha256(os.fsencode(path)).hexdigest())
        try:
            descriptor = os.open(marker, os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            if os.path.isfile(path) or os.path.islink(path):
                raise _refusal(error, path) from error
            self._handled.add(path)  # A new file destroys nothing.
            return
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_size == 0:
                is_scratch = self._is_scratch(path)
                self._log.write(Kind.FILE, path=path, kept=self._keep(path, will_be_unlinked), is_scratch=is_scratch)
                with contextlib.suppress(OSError):  # Then the next rank finds the copy.
                    os.write(descriptor, b".")
        finally:
            os.close(descriptor)
        self._handled.add(path)

    def _keep(self, path: str, will_be_unlinked: bool) -> bool:
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        copy = self._run.original_of(path)
        if os.path.isfile(copy) or os.path.islink(copy):
            return True
        try:
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            _duplicate(path, copy, may_link=will_be_unlinked and status.st_nlink == 1)
        except OSError as error:
            if os.path.isfile(copy):  # A part of it.
                os.unlink(copy)
            raise _refusal(error, path) from error
        return True

    def _is_scratch(self, path: str) -> bool:
        """Probably a temporary file that native code made in this run. It is kept too, but not worth listing."""
        is_temporary = path.startswith(self._scratch) and not path.startswith(self._home)
        return is_temporary and os.path.lexists(path) and os.lstat(path).st_mtime > self._started


def _refusal(error: OSError, path: str) -> OSError:
    message = f"torchsan could not keep a copy, and so left the file alone ({error.strerror})"
    return OSError(error.errno, f"{message}; choose another --run-dir", path)


def _duplicate(path: str, copy: str, *, may_link: bool) -> None:
    import shutil

    if may_link:
        try:
            os.link(path, copy, follow_symlinks=False)
        except (OSError, NotImplementedError):
            pass  # Another file system.
        else:
            return
    shutil.copy2(path, copy, follow_symlinks=False)
