"""Tell the user's frames from those of libraries, torch and torchsan, and find the user's current line."""

import dis
import functools
import inspect
import itertools
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from torchsan.compat.modes import MODE_DISPATCH_CODE
from torchsan.probe import core
from torchsan.probe.guard import contained
from torchsan.probe.patches import Patches


class Owner(IntEnum):
    TORCHSAN = 0
    PLATFORM = 1  # Python and torch.
    LIBRARY = 2
    USER = 3


USER, LIBRARY = Owner.USER, Owner.LIBRARY  # Looking up a member of an enum is slow.


Position = tuple[int | None, int | None, int | None, int | None]


class Site(NamedTuple):
    """The place of one bytecode instruction. Its line and columns are worked out only on demand."""

    code: CodeType
    instruction: int

    def __hash__(self) -> int:
        """Hash cheaply: a code object's own hash reads all its bytecode, and that of each function inside it."""
        return self[0].co_firstlineno << 16 ^ self[1]

    @property
    def file(self) -> str:
        return _absolute(self.code.co_filename)

    @property
    def position(self) -> Position:
        return _position_of(self)

    @property
    def line(self) -> int:
        return self.position[0] or self.code.co_firstlineno


Stack = tuple[Site, ...]
"""Innermost first."""


@functools.lru_cache(maxsize=4096)
def _position_of(site: Site) -> Position:
    """Look up a site's lines and columns, which takes as long as its function is."""
    positions = itertools.islice(site.code.co_positions(), max(site.instruction, 0) // 2, None)
    return next(positions, (None, None, None, None))


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple({os.path.join(resolve(path), "") for path in paths for resolve in (os.path.abspath, os.path.realpath)})


_OURS = _folders(str(Path(__file__).parents[2]))
_MODE_DISPATCH = os.path.abspath(torch.overrides.__file__)
"""This file of torch's is on the stack only because of our function mode."""
_TORCH = _folders(os.path.dirname(torch.__file__))
_INSTALLED = _folders(*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts"))
_STANDARD = _folders(sysconfig.get_path("stdlib"))
TYPED_IN = ("<ipython-input-", "<python-input-", "<stdin>")
SHARE_THE_SNAPSHOT = frozenset({"locals", "vars", "exec"})
PACKAGE_FOLDERS = re.compile(r".*/(?:site|dist)-packages/")


def install(patches: Patches) -> None:
    """Forget the files' owners, which depend on the probe's options."""
    owner_of.cache_clear()
    patches.on_undo(owner_of.cache_clear)


@functools.cache
def _absolute(filename: str) -> str:
    """Return the absolute path. It is cached on first sight, before the script can change directory."""
    return filename if filename.startswith("<") else os.path.abspath(filename)


@functools.cache
def owner_of(filename: str) -> Owner:
    if filename.startswith(TYPED_IN):
        return Owner.USER
    if filename.startswith("<"):
        return Owner.PLATFORM if filename.startswith("<frozen") else Owner.LIBRARY
    if filename.endswith(".pyx"):  # Compiled, and named by a path in someone else's source tree.
        return Owner.LIBRARY
    path = _absolute(filename)
    if path.startswith(_OURS) or path == _MODE_DISPATCH:
        return Owner.TORCHSAN
    if path.startswith(_TORCH):
        return Owner.PLATFORM
    if packages := PACKAGE_FOLDERS.match(path):
        return Owner.USER if _is_listed(path, packages[0]) else Owner.LIBRARY
    if path.startswith(_INSTALLED):
        return Owner.USER if _is_listed(path, os.path.dirname(path)) else Owner.LIBRARY
    return Owner.PLATFORM if path.startswith(_STANDARD) else Owner.USER


def _is_listed(path: str, installed_in: str) -> bool:
    """Whether the setting `user-code` names the file. A listed folder does not include an environment inside it."""
    given = core.current.options.user_code
    folders = [*_folders(*filter(os.path.isabs, given))]
    folders += [os.path.join(installed_in, *name.split("."), "") for name in given if not os.path.isabs(name)]
    listed = tuple(folder for folder in folders if folder.startswith(installed_in))
    return any(f"{name}{os.sep}".startswith(listed) for name in (path, path.removesuffix(".py")))


def is_users_function(function: Callable[..., object]) -> bool:
    inner = function.func if isinstance(function, functools.partial) else function
    code = getattr(inspect.unwrap(inner), "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return code is not None and owner_of(code.co_filename) is USER


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller() -> FrameType | None:
    """The innermost frame that is not torchsan's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and owner_of(frame.f_code.co_filename) is Owner.TORCHSAN:
        frame = frame.f_back
    return frame


def user_caller() -> Site | None:
    """Return the site of the call into torchsan, if the user's own code made it."""
    frame = caller()
    if frame is None or owner_of(frame.f_code.co_filename) is not Owner.USER:
        return None
    return Site(frame.f_code, frame.f_lasti)


def user_stack() -> Stack:
    sites = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # Runs for each factory call and transfer, hence no generator.
        code = frame.f_code
        if owner_of(code.co_filename) is Owner.USER:
            sites.append(Site(code, frame.f_lasti))
        frame = frame.f_back
    return tuple(sites) or best_sites(Site(frame.f_code, frame.f_lasti) for frame in live_frames())


Walked = tuple[FrameType | None, Site | None, Site | None]
"""A running frame, with what `sites_of` has returned for it."""
NOT_WALKED: Walked = None, None, None


def sites_of(frame: FrameType | None, walked: Walked = NOT_WALKED) -> tuple[Site | None, Site | None]:
    """Return the site of the innermost user's frame, and that of the innermost library's frame within it.

    This runs for every call on the tape. Within a library's model, the user's frame is some fifty further out.
    """
    library, end = None, walked[0]
    while frame is not end:
        if frame is None:
            return None, library
        owner = owner_of((code := frame.f_code).co_filename)
        if owner is USER:
            return tuple.__new__(Site, (code, frame.f_lasti)), library
        if owner is LIBRARY and library is None:
            library = Site(code, frame.f_lasti)
        frame = frame.f_back
    return walked[1], library or walked[2]


def site_of(frame: FrameType | None) -> Site | None:
    """Return the site of the innermost user's frame, else of a library's."""
    users, library = sites_of(frame)
    return users or library


def live_frames() -> list[FrameType]:
    """This thread's frames, and those that it works for."""
    frames = list(outward(sys._getframe(1)))
    return [*frames, *worked_for(frames)]


def worked_for(frames: list[FrameType]) -> Iterator[FrameType]:
    """Yield the main thread's frames, if these are a helper thread's and none is the user's."""
    main = threading.main_thread().ident
    if main != threading.get_ident() and all(owner_of(f.f_code.co_filename) is not Owner.USER for f in frames):
        yield from outward(sys._current_frames().get(main or 0))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables and leave no trace.

    Before Python 3.13, `f_locals` fills a snapshot on a function's frame. It would keep deleted tensors alive, so we
    empty it again. It is also what `locals()` returns, so we keep away from a function that may be using it.
    """
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if not SHARE_THE_SNAPSHOT.isdisjoint(frame.f_code.co_names) and _shares_snapshot(frame.f_code):  # Hashing is slow.
        return {}
    variables = dict(snapshot := frame.f_locals)
    # The frame, this variable and the argument refer to it. A fourth may be a running `eval`.
    if frame.f_trace is None and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Like `locals_of`, where no function may be left out, as in a finding. It may refresh what `locals()` returned."""
    return locals_of(frame) or dict(frame.f_locals)


@functools.lru_cache(maxsize=256)
def _shares_snapshot(code: CodeType) -> bool:
    """Whether the function calls `locals`, `exec`, or `vars` without an argument."""
    return any(
        load.argval != "vars" or "CALL" in following.opname
        for load, following in itertools.pairwise(dis.get_instructions(code))
        if load.opname == "LOAD_GLOBAL" and load.argval in SHARE_THE_SNAPSHOT
    )


def best_sites(sites: Iterable[Site]) -> Stack:
    """Keep the user's sites, or those of libraries if the program is itself an installed package."""
    by_owner: dict[Owner, list[Site]] = {Owner.USER: [], Owner.LIBRARY: []}
    for place in sites:
        by_owner.get(owner_of(place.code.co_filename), []).append(place)
    return tuple(by_owner[Owner.USER] or by_owner[Owner.LIBRARY])


@contained
def hide_own_frames(error: BaseException) -> None:
    """Remove torchsan's frames from the traceback, so that it reads as it does without torchsan."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if owner_of(code.co_filename) is not Owner.TORCHSAN:
            entries.append(entry)
        elif (
            code is MODE_DISPATCH_CODE
            and entries
            and owner_of(entries[-1].tb_frame.f_code.co_filename) is Owner.PLATFORM
        ):
            entries.pop()  # It handed itself to our mode, which called it again.
        entry = entry.tb_next
    for entry, following in itertools.zip_longest(entries, entries[1:]):
        entry.tb_next = following
    error.__traceback__ = entries[0] if entries else None
