"""Keep what a replay on one rank needs from the others: the weights that FSDP gathers, and what DTensor receives."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.compat.interception import Unobserved
from torchsan.compat.internals import FSDP_GATHERING, FUNCTIONAL_COLLECTIVES, StorageBase, is_in_backward
from torchsan.numeric.tape.calls import MOST_KEPT_BYTES, Tapes
from torchsan.probe import bus, core
from torchsan.probe.events.program import Collective
from torchsan.probe.loop.function_mode import unwatched
from torchsan.probe.patches import Patches
from torchsan.virtual.machine import memory

MOST_HOST_BYTES = 1 << 30
"""The room for weights on the CPU, and so on virtual GPUs. A real GPU has less to spare."""
FRAMES_TO_CALLER = 8


class Gathered:
    """The latest contents of each storage that FSDP has emptied, as it does after each use of its weights."""

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()
        """For each such storage another one, or None if there was no room."""
        self._is_copied = WeakIdKeyDictionary()

    def before_resize(self, storage: Any, size: int) -> None:
        if size:
            if not is_in_backward():  # That gathers the weights of the forward pass again.
                self._is_copied[storage] = False
        elif storage.nbytes() and not self._is_copied.get(storage):
            self._is_copied[storage] = True
            with bus.muted(), memory.exempt(), Unobserved():
                if storage not in self.copies:
                    self.copies[storage] = storage.clone() if self._has_room(storage) else None
                elif (copy := self.copies[storage]) is not None and copy.nbytes() == storage.nbytes():
                    copy.copy_(storage)

    def _has_room(self, storage: Any) -> bool:
        room = MOST_HOST_BYTES if StorageBase.device.__get__(storage).type == "cpu" else MOST_KEPT_BYTES
        return bool(storage.nbytes() + sum(copy.nbytes() for copy in self.copies.values() if copy is not None) <= room)


def keep_received(collective: Collective) -> None:
    """Put the result of a functional collective on the tape. These are the ones that DTensor makes."""
    frames = collective.frames[:FRAMES_TO_CALLER]
    if collective.tensors and any(frame.f_code.co_filename.endswith(FUNCTIONAL_COLLECTIVES) for frame in frames):
        core.of_episode(Tapes).current.receive(collective.operation, collective.tensors[0])


def install(patches: Patches) -> None:
    def wrap_all(paths: tuple[str, ...], module: ModuleType) -> None:
        for *owners, name in (path.split(".") for path in paths):
            patches.wrap(functools.reduce(getattr, owners, module), name, _gather)

    patches.after_import({name: functools.partial(wrap_all, paths) for name, paths in FSDP_GATHERING.items()})
    patches.wrap(torch.UntypedStorage, "resize_", _resize)


def _gather(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Leave FSDP's own work off the tape, which takes the gathered weights as they are."""
    if not is_compiling():
        core.of_episode(Tapes).is_sharded = True
    return unwatched(original, *args, **kwargs)


def _resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
    if not is_compiling() and (tapes := core.of_episode(Tapes)).is_sharded and not tapes.obstacle:
        core.of_episode(Gathered).before_resize(storage, size)
    return original(storage, size)
