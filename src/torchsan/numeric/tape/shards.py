"""Keep what a replay on one rank needs from the others: the weights that FSDP gathers, and what DTensor receives."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling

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


@dataclass(slots=True)
class Kept:
    storage: weakref.ref[Any]
    copy: Any
    """Another storage, or None if there was no room."""
    is_current: bool = True


class Gathered:
    """The latest contents of each storage that FSDP has emptied, as it does after each use of its weights."""

    def __init__(self) -> None:
        self._kept: dict[int, Kept] = {}
        """By the storage's id. This is asked four times in a step for each weight, and weak keys are slow."""

    def of(self, storage: Any) -> Kept | None:
        return self._kept.get(id(storage))

    def before_resize(self, storage: Any, size: int) -> None:
        if (kept := self._kept.get(key := id(storage))) is None:
            if not size and storage.nbytes():
                with bus.muted(), memory.exempt(), Unobserved():
                    copy = storage.clone() if self._has_room(storage) else None
                self._kept[key] = Kept(weakref.ref(storage, lambda _: self._kept.pop(key)), copy)
        elif kept.copy is None:
            return
        elif size:
            kept.is_current &= is_in_backward()  # That gathers the weights of the forward pass again.
        elif not kept.is_current and kept.copy.nbytes() == storage.nbytes():
            kept.is_current = True
            with bus.muted(), Unobserved():
                kept.copy.copy_(storage)

    def _has_room(self, storage: Any) -> bool:
        room = MOST_HOST_BYTES if StorageBase.device.__get__(storage).type == "cpu" else MOST_KEPT_BYTES
        copies = [kept.copy for kept in list(self._kept.values()) if kept.copy is not None]
        return sum(each.nbytes() for each in (storage, *copies)) <= room


def keep_received(collective: Collective) -> None:
    """Put the result of a functional collective on the tape. These are the ones that DTensor makes."""
    for frame in collective.frames[:FRAMES_TO_CALLER] if collective.tensors else ():
        if frame.f_code.co_filename.endswith(FUNCTIONAL_COLLECTIVES):
            core.of_episode(Tapes).current.receive(collective.operation, collective.tensors[0])
            return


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
    state = core.current.episode.state
    if not is_compiling() and (tapes := state[Tapes]).is_sharded and not tapes.obstacle:
        state[Gathered].before_resize(storage, size)
    return original(storage, size)
