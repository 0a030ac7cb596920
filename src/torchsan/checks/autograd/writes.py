"""Remember which lines wrote to which tensors, since autograd's errors will not say."""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan.checks.check import on
from torchsan.compat.internals import no_torch_function, version_of
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import Step, Wrote
from torchsan.probe.loop.optimizers import all_optimizers
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import storages_of
from torchsan.probe.values import tensors_among

MOST_WRITES = 4096


class Write(NamedTuple):
    storage: "weakref.ref[Any]"
    version: int
    is_attached: bool
    """False for a write through `.data`, which has a version of its own."""
    stack: Stack
    """For a module with `inplace=True`, where it was built."""


class Built(weakref.WeakKeyDictionary[object, Stack]):
    """Where objects were made whose later work may fail, such as modules with `inplace=True`."""


class Writes:
    def __init__(self) -> None:
        self.recent: deque[Write] = deque(maxlen=MOST_WRITES)
        self.steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, Stack]()

    def to(self, tensor: Tensor) -> list[Write]:
        return [write for write in list(self.recent) if any(write.storage() is each for each in storages_of(tensor))]

    @on(Step)
    @bus.only_while(lambda self: core.current.episode.pace or not all(each in self.steps for each in all_optimizers()))
    def stepped(self, step: Step) -> None:
        self.steps[step.optimizer] = user_stack()

    @on(Wrote)
    def wrote(self, write: Wrote) -> None:
        """Note a write. Outside sampled steps, leave out those of hand-written optimizers, which are many."""
        with no_torch_function():
            for target in tensors_among([write.target]):
                is_wanted = core.current.episode.pace or (target.requires_grad and torch.is_grad_enabled())
                if is_wanted and not target.is_inference() and (storage := next(storages_of(target), None)) is not None:
                    stack = (write.module is not None and core.of_probe(Built).get(write.module)) or user_stack()
                    self.recent.append(Write(weakref.ref(storage), version_of(target), target.requires_grad, stack))


def note_building(original: Callable[..., None], made: object, /, *args: Any, **kwargs: Any) -> None:
    original(made, *args, **kwargs)
    if getattr(made, "inplace", True):
        core.of_probe(Built)[made] = user_stack()


def install(patches: Patches) -> None:
    for kind in vars(nn).values():
        if isinstance(kind, type) and "inplace" in getattr(kind, "__constants__", ()):
            patches.wrap(kind, "__init__", note_building)
