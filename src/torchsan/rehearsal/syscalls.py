"""Have Linux announce each change to a file before it is made, whatever program or library makes it.

A seccomp filter holds such a system call until we answer; see seccomp_unotify(2). It needs no privilege, every
descendant inherits it, and calls that only read pass without waking us.
"""

import contextlib
import ctypes
import fcntl
import os
import platform
import re
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torchsan.rehearsal.changes import OVERWRITING, WRITING, Action, Change, probe_descriptor
from torchsan.stored.files import PRIVATE_MODE


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    action: Action
    arguments: str
    """A letter for each, in order. d: a descriptor, p: a path from it, P: a path from the working directory,
    o: the flags of `open`, O: the address of those, a: AT_ flags, and a dot for any other."""
    flags: int = 0


SYSCALLS = {
    "openat": Syscall(257, 56, Action.WRITE, "dpo"),
    "open": Syscall(2, None, Action.WRITE, "Po"),
    "openat2": Syscall(437, 437, Action.WRITE, "dpO"),
    "creat": Syscall(85, None, Action.WRITE, "P", OVERWRITING),
    "truncate": Syscall(76, 45, Action.WRITE, "P", os.O_WRONLY),
    "mkdir": Syscall(83, None, Action.CREATE, "P"),
    "mkdirat": Syscall(258, 34, Action.CREATE, "dp"),
    "mknod": Syscall(133, None, Action.CREATE, "P"),
    "mknodat": Syscall(259, 33, Action.CREATE, "dp"),
    "symlink": Syscall(88, None, Action.CREATE, ".P"),
    "symlinkat": Syscall(266, 36, Action.CREATE, ".dp"),
    "link": Syscall(86, None, Action.LINK, "PP"),
    "linkat": Syscall(265, 37, Action.LINK, "dpdp"),
    "unlink": Syscall(87, None, Action.REMOVE, "P"),
    "unlinkat": Syscall(263, 35, Action.REMOVE, "dp"),
    "rmdir": Syscall(84, None, Action.REMOVE, "P"),
    "rename": Syscall(82, None, Action.RENAME, "PP"),
    "renameat": Syscall(264, 38, Action.RENAME, "dpdp"),
    "renameat2": Syscall(316, 276, Action.RENAME, "dpdp"),
    "chmod": Syscall(90, None, Action.ATTRIBUTES, "P"),
    "fchmod": Syscall(91, 52, Action.ATTRIBUTES, "d"),
    "fchmodat": Syscall(268, 53, Action.ATTRIBUTES, "dp"),
    "fchmodat2": Syscall(452, 452, Action.ATTRIBUTES, "dp.a"),
    "chown": Syscall(92, None, Action.ATTRIBUTES, "P"),
    "fchown": Syscall(93, 55, Action.ATTRIBUTES, "d"),
    "lchown": Syscall(94, None, Action.ATTRIBUTES, "P", os.O_NOFOLLOW),
    "fchownat": Syscall(260, 54, Action.ATTRIBUTES, "dp..a"),
    "utime": Syscall(132, None, Action.ATTRIBUTES, "P"),
    "utimes": Syscall(235, None, Action.ATTRIBUTES, "P"),
    "futimesat": Syscall(261, None, Action.ATTRIBUTES, "dp"),
    "utimensat": Syscall(280, 88, Action.ATTRIBUTES, "dp.a"),
}
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
"""The kernel's code for the architecture, and the number of the `seccomp` call."""
OLDEST_KERNEL = (5, 5)
MOST_PATH_BYTES = 4096
AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
SET_NO_NEW_PRIVS, SET_MODE_FILTER, SPEC_ALLOW, NEW_LISTENER, WAIT_KILLABLE_RECV = 38, 1, 4, 8, 32
RECEIVE, SEND, SET_FLAGS, CONTINUE, WAKE_AT_ONCE = 0xC0502100, 0xC0182101, 0x40082104, 1, 1
NOTIFICATION, RESPONSE, INSTRUCTION = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI"), struct.Struct("=HBBI")
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16
ALLOW, NOTIFY, SUCCEED = 0x7FFF0000, 0x7FC00000, 0x00050000
Instruction = tuple[int, int, int, int]


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.has_missed_calls = False
        """Those of a process whose memory we may not read."""
        self._syscalls = _by_number()
        with contextlib.suppress(OSError):  # From Linux 6.6.
            fcntl.ioctl(descriptor, SET_FLAGS, WAKE_AT_ONCE)

    def answer(self, before: Callable[[Change], int]) -> None:
        """Wait for one held call. Let it go on, or fail it with the error number that `before` returns."""
        notification = bytearray(NOTIFICATION.size)
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # A signal has ended the call.
            fcntl.ioctl(self.descriptor, RECEIVE, notification)
            key, thread, _, number, _, _, *arguments = NOTIFICATION.unpack(notification)
            try:
                change = _decode(self._syscalls[number], thread, arguments)
            except (OSError, OverflowError) as unreadable:  # Else a bad argument, which the kernel refuses too.
                self.has_missed_calls |= isinstance(unreadable, PermissionError)
                error = 0
            else:
                error = before(change)
            fcntl.ioctl(self.descriptor, SEND, RESPONSE.pack(key, 0, -error, 0 if error else CONTINUE))


def filter_this_thread(node: str) -> Listener | None:
    """Hold the calls of this thread and of all that it starts, for good. None where the system cannot."""
    if not _is_supported():
        return None
    architecture, seccomp = MACHINES[platform.machine()]
    instructions = _program(architecture, node)
    code = ctypes.create_string_buffer(b"".join(INSTRUCTION.pack(*instruction) for instruction in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_ulong, (SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    for waiting in WAIT_KILLABLE_RECV, 0:  # From Linux 5.19, a signal need not interrupt a call while we copy a file.
        arguments = map(ctypes.c_long, (seccomp, SET_MODE_FILTER, SPEC_ALLOW | NEW_LISTENER | waiting))
        if (descriptor := libc.syscall(*arguments, program)) >= 0:
            return Listener(descriptor)
    return None


def _is_supported() -> bool:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        return False
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    may_read_descendants = not yama.exists() or int(yama.read_text()) < 2
    return may_read_descendants and tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= OLDEST_KERNEL


def _by_number() -> dict[int, Syscall]:
    return {number: call for call in SYSCALLS.values() if (number := getattr(call, platform.machine())) is not None}


def _program(architecture: int, node: str) -> list[Instruction]:
    def when(test: int, value: int, *block: Instruction) -> list[Instruction]:
        return [(test, 0, len(block), value), *block]

    def argument(position: int) -> Instruction:
        return LOAD, 0, 0, FIRST_ARGUMENT + 8 * position

    allow, notify = (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, NOTIFY)
    program = [(LOAD, 0, 0, ARCHITECTURE), (IF_EQUAL, 1, 0, architecture), allow, (LOAD, 0, 0, NUMBER)]
    for number, call in _by_number().items():
        block = [notify]
        if (flags := call.arguments.find("o")) >= 0:  # Our own logs are opened with a mode that nobody else gives.
            unless_ours = [argument(flags + 1), *when(IF_EQUAL, PRIVATE_MODE, allow), notify]
            block = [argument(flags), *when(IF_ANY_BIT, WRITING, *unless_ours), allow]
        elif call is SYSCALLS["fchmod"]:
            block = [argument(0), *when(IF_EQUAL, probe_descriptor(node), (RETURN, 0, 0, SUCCEED)), notify]
        program += when(IF_EQUAL, number, *block)
    return [*program, allow]


def _decode(call: Syscall, thread: int, arguments: list[int]) -> Change:
    paths: list[str] = []
    flags, descriptor = call.flags, AT_FDCWD
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        for letter, value in zip(call.arguments, arguments, strict=False):
            if letter == "d":
                descriptor = ctypes.c_int(value).value
            elif letter in "pP":
                name = os.pread(memory.fileno(), MOST_PATH_BYTES, value).partition(b"\0")[0] if value else b""
                paths.append(_absolute(thread, descriptor, os.fsdecode(name)))
            elif letter in "oO":
                flags = value if letter == "o" else int.from_bytes(os.pread(memory.fileno(), 8, value), sys.byteorder)
            elif letter == "a" and value & AT_SYMLINK_NOFOLLOW:
                flags = os.O_NOFOLLOW
    path, target, *_ = *(paths or [_absolute(thread, descriptor, "")]), ""
    return Change(call.action, thread, path, target, flags)


def _absolute(thread: int, descriptor: int, name: str) -> str:
    start = f"/proc/{thread}/cwd" if descriptor == AT_FDCWD else f"/proc/{thread}/fd/{descriptor}"
    return os.path.join(start, name) if name else os.readlink(start)
