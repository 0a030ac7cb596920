"""A change that a process is about to make to a file."""

import os
from enum import StrEnum
from typing import NamedTuple

WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
OVERWRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class Action(StrEnum):
    WRITE = "write"
    CREATE = "create"
    """A folder or a symbolic link."""
    LINK = "link"
    REMOVE = "remove"
    RENAME = "rename"
    ATTRIBUTES = "attributes"
    """Permissions, owner or times."""


class Change(NamedTuple):
    action: str
    thread: int
    """The system's id of the thread that makes it. Where threads have none of their own, the process's."""
    path: str
    """Absolute, with its symbolic links not yet resolved."""
    target: str = ""
    """The new name, of a link or a rename."""
    flags: int = 0
    """Those of `open`. O_NOFOLLOW also marks a change to the attributes of a symbolic link itself."""


def probe_descriptor(node: str) -> int:
    """A descriptor that no process has. Only under this node's filter does `fchmod` succeed on it."""
    return 0x7F000000 | int(node[:6], 16)


def is_announced_by_kernel(node: str) -> bool:
    try:
        os.fchmod(probe_descriptor(node), 0)
    except OSError:
        return False
    return True
