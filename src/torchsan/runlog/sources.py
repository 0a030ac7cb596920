"""Copies of the files in the ranks' stacks, so that a hang is explained from the run directory alone."""

import contextlib
import hashlib
import os

from torchsan.runlog.layout import RunDirectory
from torchsan.runlog.secrets import lines_without_secrets
from torchsan.stored.files import Unreadable, create_private, open_stored

MOST_BYTES = 1 << 20


def keep_source(run: RunDirectory, file: str) -> None:
    copy = _copy_of(run, file)
    if os.path.exists(copy):
        return
    content = "".join(lines_without_secrets(file)).encode(errors="replace")
    if 0 < len(content) <= MOST_BYTES:
        draft = f"{copy}.{os.urandom(4).hex()}"  # Other ranks are at it too.
        with contextlib.suppress(OSError):
            with open(create_private(draft), "wb") as output:
                output.write(content)
            os.replace(draft, copy)


def kept_source(run: RunDirectory, file: str) -> str:
    """The text of the file's copy, or nothing if there is none."""
    try:
        with open_stored(_copy_of(run, file), MOST_BYTES) as copy:
            return copy.read().decode(errors="replace")
    except (OSError, Unreadable):
        return ""


def _copy_of(run: RunDirectory, file: str) -> str:
    return os.path.join(run.ranks, hashlib.sha256(file.encode(errors="replace")).hexdigest()[:32] + ".source")
