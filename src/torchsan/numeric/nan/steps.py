"""Find the line at fault in an optimizer that is not torch's own, by repeating its step on a copy."""

import functools
import inspect
import math
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan.compat.internals import with_contents
from torchsan.numeric.measure import MEASURED
from torchsan.numeric.models import Models
from torchsan.numeric.nan.replay import Replay, no_trace_left
from torchsan.numeric.nan.replay_mode import is_distributed
from torchsan.numeric.nan.sources import NanSource
from torchsan.numeric.tape import call_state
from torchsan.numeric.tape.calls import MOST_KEPT_BYTES, Tapes
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Owner, owner_of
from torchsan.probe.core import When
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.virtual.machine import memory


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether its `step` is the user's or a library's."""
    return _is_outside_torch(type(optimizer).step)


@functools.lru_cache(maxsize=16)
def _is_outside_torch(step: Any) -> bool:
    code = getattr(inspect.unwrap(step), "__code__", None)
    return code is not None and owner_of(code.co_filename) >= Owner.LIBRARY


class Twin:
    """A copy of an optimizer, with its weights, their gradients and its state. It shares the rest of the script."""

    def __init__(self, optimizer: Optimizer, *, repairs: bool) -> None:
        """`repairs` puts finite values in the place of those that the step has spoiled."""
        self.copies: dict[int, Any] = {}
        """By the id of the original."""
        self.randomness = call_state.randomness()
        self._repairs = repairs
        with bus.muted(), memory.exempt(), torch.no_grad():
            for weight in parameters_of(optimizer):
                copy = self.copies[id(weight)] = self._clone(weight, 1.0).requires_grad_(weight.requires_grad)
                vars(copy).update(vars(weight) | vars(copy))
                if weight.is_leaf and weight.grad is not None and weight.grad.dtype == weight.dtype:
                    copy.grad = self._clone(weight.grad, 0.0)
            self._copy(optimizer.state, is_state=True)
            self.optimizer = self._copy(optimizer)

    def step(self) -> None:
        self.randomness.restore()
        step = inspect.unwrap(type(self.optimizer).step)  # Without the hooks that surround it.
        closure = inspect.signature(step).parameters.get("closure")
        is_required = closure is not None and closure.default is closure.empty
        with torch.no_grad():
            step(self.optimizer, **({"closure": lambda: torch.ones(())} if is_required else {}))

    def _clone(self, tensor: Tensor, filler: float) -> Tensor:
        if is_distributed(type(tensor)):  # Its own operators may call other ranks.
            return with_contents(tensor, lambda shard: self._clone(shard, filler))
        if self._repairs and tensor.dtype in MEASURED and tensor.layout is torch.strided:
            return tensor.detach().nan_to_num(filler, filler, filler)
        return tensor.detach().clone()

    def _copy(self, held: Any, *, is_state: bool = False) -> Any:
        if id(held) in self.copies:
            return self.copies[id(held)]
        copy: Any = held
        part = functools.partial(self._copy, is_state=is_state)
        if isinstance(held, Tensor):
            copy = self._clone(held, 0.0)
        elif isinstance(held, torch.Generator):
            copy = held.clone_state()
        elif type(held) in (list, tuple, set):
            copy = type(held)(map(part, held))
        elif type(held) in (dict, defaultdict, OrderedDict):
            copy = self.copies[id(held)] = held.copy()
            copy.clear()
            copy.update((part(key), part(value)) for key, value in held.items())
        elif isinstance(held, Optimizer):  # A scheduler binds a `step` to the instance, and so may a hook be bound.
            copy = self.copies[id(held)] = object.__new__(type(held))
            for name, value in vars(held).items():
                if name != "step":
                    vars(copy)[name] = OrderedDict() if name.endswith("_hooks") else part(value)
        elif is_state and _is_plain_object(held):  # Such as a preconditioner.
            copy = self.copies[id(held)] = object.__new__(type(held))
            vars(copy).update({name: self._copy(value) for name, value in vars(held).items()})
        return self.copies.setdefault(id(held), copy)


def _is_plain_object(held: object) -> bool:
    is_special = callable(held) or isinstance(held, nn.Module) or hasattr(type(held), "__del__")
    return type(held).__new__ is object.__new__ and hasattr(held, "__dict__") and not is_special


def _twin_of(optimizer: Optimizer, *, repairs: bool, room: float = math.inf) -> Twin | None:
    try:
        size = sum(weight.numel() * weight.itemsize for weight in parameters_of(optimizer))
        return Twin(optimizer, repairs=repairs) if size <= room else None
    except (RuntimeError, TypeError, ValueError):  # Memory is short, or a weight is lazy or of a class that refuses.
        return None


class Steps:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._before: Twin | None = None

    def before_update(self, optimizer: Optimizer) -> None:
        """Copy a small optimizer in the first steps, whose zeros and counts are gone afterwards."""
        self._received().clear()
        if core.current.episode.pace is When.FIRST:
            self._before = _twin_of(optimizer, repairs=False, room=MOST_KEPT_BYTES / 4)

    def after_update(self) -> None:
        self._before = None

    def source_in(self, optimizer: Optimizer, weight: Tensor) -> NanSource | None:
        """Return the operation of the latest step that spoiled the weight, if the step does so again."""
        if not has_own_step(optimizer):
            return None
        with no_trace_left():
            twin = self._before if self._before and id(optimizer) in self._before.copies else None
            if (twin := twin or _twin_of(optimizer, repairs=True)) is None:
                return None
            tensors = [each for each in twin.copies.values() if isinstance(each, Tensor)]
            gradients = [each.grad for each in tensors if each.grad is not None]
            replay = Replay(self._models)
            replay.mode.received = [*self._received()]
            return replay.source_in_code(twin.step, [*tensors, *gradients], twin.copies[id(weight)])

    def _received(self) -> list[tuple[str, Tensor]]:
        """Return the results of the collectives since the tape's last call, which are the step's own."""
        tape = core.of_episode(Tapes).current
        return tape.received.get(len(tape.calls), [])
