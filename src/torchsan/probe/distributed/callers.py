"""Find who makes a collective. FSDP makes hundreds in a step, so the stack is walked once for all that ask."""

import functools
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

from torchsan.compat.internals import DDP_PRE_FORWARD, DDP_SYNC_BUFFERS, ENGINE_CODE, is_in_backward
from torchsan.probe.code.frames import LIBRARY, USER, Owner, Site, Stack, owner_of, user_stack

DDP_FILE = os.path.join("nn", "parallel", "distributed.py")
DDP_ROLES = {DDP_SYNC_BUFFERS: "buffers", DDP_PRE_FORWARD: "buckets", "__init__": "setup"}
FILE_ROLES = {
    os.path.join("algorithms", "join.py"): "join",
    os.path.join("nn", "modules", "_functions.py"): "batchnorm",
    os.path.join("distributed", "fsdp", ""): "fsdp",
}
MOST_LIBRARY_FRAMES = 16


class Callers(NamedTuple):
    role: str
    """The part of torch that makes the call, or "" if the script or a library does."""
    between: list[FrameType]
    """The frames of torch and of libraries, from the call to the user's code."""
    users: list[FrameType]

    def stack(self) -> Stack:
        return tuple([tuple.__new__(Site, (each.f_code, each.f_lasti)) for each in self.users]) or user_stack()

    def libraries(self) -> list[FrameType]:
        """The nearest frames of the libraries that make the call for the user's code."""
        between = () if self.role else self.between
        return [each for each in between if owner_of(each.f_code.co_filename) is LIBRARY][:MOST_LIBRARY_FRAMES]


def find_callers() -> Callers:
    role, between, users = "", [], list[FrameType]()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if owner := owner_of(filename := frame.f_code.co_filename):  # Half the frames are ours.
            if owner is USER:
                users.append(frame)
            elif not users:
                between.append(frame)
                if (its := _role_of(filename, frame.f_code.co_name)) and (not role or its == "join"):
                    role = its
        frame = frame.f_back
    if is_in_backward():
        role = role if users else role or "gradients"  # CUDA's backward has a thread of its own.
    elif isinstance(threading.current_thread(), threading._DummyThread):
        role = "callback"  # On another rank the same call may run at once, inside `backward`.
    return Callers(role, between, users)


@functools.cache
def _role_of(filename: str, function: str) -> str:
    if (filename, function) == (ENGINE_CODE.co_filename, ENGINE_CODE.co_name):
        return "gradients"
    if filename.endswith(DDP_FILE):
        return DDP_ROLES.get(function, "")
    is_torch = owner_of(filename) is Owner.PLATFORM
    return next((role for part, role in FILE_ROLES.items() if is_torch and part in filename), "")
