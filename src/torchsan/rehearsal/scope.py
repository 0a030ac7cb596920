"""Which paths count as the user's files."""

import os
import tempfile
import time
from collections.abc import Sequence

from torchsan.runlog import RunDirectory

SHARED_MEMORY = "/dev/shm/"
SEGMENTS = tuple(SHARED_MEMORY + name for name in ("torch_", "sem.", "psm_", "nccl-", "cuda.shm", "__KMP_"))
"""Memory that processes pass to each other. DataLoader workers make one for each batch."""
TORCH_SCRATCH = ("torchelastic_", "torchinductor_", "pymp-", "pytorch-errorfile-")


def _is_device(path: str) -> bool:
    return path.startswith(SEGMENTS if path.startswith(SHARED_MEMORY) else ("/dev/", "/proc/", "/sys/"))


class Scope:
    def __init__(self, run: RunDirectory, project: str | None, ours: Sequence[str] = ()) -> None:
        """Compiled modules count only in the `project`. `ours` holds more folders in which nothing is undone."""
        self.run = run
        self._project = project
        self._began = time.time()
        self.working_directory = os.getcwd()
        self._temporary = os.path.realpath(tempfile.gettempdir())
        folders = [os.path.realpath(folder) + os.sep for folder in (*run.parts, *ours)]
        self._left_alone = (*folders, *(os.path.join(self._temporary, name) for name in TORCH_SCRATCH))
        self._left_alone_here = tuple(one for one in self._left_alone if is_within(one, self.working_directory))
        """The working directory counts even if it lies in a scratch folder."""

    def covers(self, path: str) -> bool:
        left_alone = self._left_alone_here if is_within(path, self.working_directory) else self._left_alone
        if not path or _is_device(path) or (path + os.sep).startswith(left_alone):
            return False
        if "__pycache__" in path.split(os.sep):
            return self._project is not None and is_within(path, self._project) and "-packages/" not in path
        return True

    def is_needed(self, path: str) -> bool:
        """Whether removing the path would take the run's logs or the kept originals with it."""
        run = self.run
        is_log = is_within(path, run.events) and path != run.spare_flag
        is_kept = is_within(path, run.files) and not is_within(path, run.held_uploads)
        return bool(path) and (is_log or is_kept or is_within(run.manifest, path))

    def is_new_temporary(self, path: str, status: os.stat_result) -> bool:
        is_temporary = is_within(path, self._temporary) and not is_within(path, self.working_directory)
        return is_temporary and status.st_mtime > self._began


def is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(os.path.join(folder, ""))
