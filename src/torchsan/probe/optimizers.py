"""Count optimizer steps, and remember which line placed each optimizer's state."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchsan.compat.internals import STEP_WRAPPER_CODE
from torchsan.probe import bus
from torchsan.probe.faults import ParametersRejected, forgives
from torchsan.probe.frames import Stack, user_stack
from torchsan.probe.happenings import OptimizerCreated, Step
from torchsan.probe.patches import Patches


class Placement(NamedTuple):
    by: str
    stack: Stack


steps_done = 0
_placements: weakref.WeakKeyDictionary[Optimizer, Placement] = weakref.WeakKeyDictionary()
_created: weakref.WeakKeyDictionary[Optimizer, Stack] = weakref.WeakKeyDictionary()


def all_optimizers() -> list[Optimizer]:
    return [optimizer for reference in _created.keyrefs() if (optimizer := reference()) is not None]


def creation_of(optimizer: Optimizer) -> Stack:
    return _created.get(optimizer, ())


def state_placement(optimizer: Optimizer) -> Placement | None:
    return _placements.get(optimizer)


def install(patches: Patches) -> None:
    patches.set(sys.modules[__name__], steps_done=0)
    patches.on_undo(_created.clear)
    patches.wrap(Optimizer, "__init__", _init)
    patches.wrap(Optimizer, "add_param_group", _add_param_group)
    patches.wrap(Optimizer, "load_state_dict", _load_state_dict)
    patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)


def _init(original: Callable[..., None], self: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _created[self] = user_stack()
    _placements[self] = Placement("constructor", _created[self])
    bus.publish(OptimizerCreated())


def _add_param_group(original: Callable[..., None], self: Optimizer, param_group: dict[str, Any]) -> None:
    try:
        original(self, param_group)
    except ValueError as error:
        computed = [p for p in param_group.get("params", ()) if isinstance(p, torch.Tensor) and not p.is_leaf]
        if not computed or not forgives(ParametersRejected.of(error, computed)):
            raise
        for tensor in computed:
            tensor.retain_grad()  # An optimizer takes that for a leaf.
        original(self, param_group)


def _load_state_dict(original: Callable[..., None], self: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _placements[self] = Placement("load_state_dict", user_stack())


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    global steps_done
    if torch.compiler.is_compiling():
        return
    placement = _placements.get(optimizer)
    if placement is None or placement.by == "constructor":
        _placements[optimizer] = Placement("first step", user_stack())
    # An optimizer that wraps or extends another steps both, and that is one step.
    if _steps_running() <= 1:
        steps_done += 1
        bus.publish(Step(optimizer, steps_done))


def _steps_running() -> int:
    frame: FrameType | None = sys._getframe(2)
    count = 0
    while frame is not None:  # Runs in every step, hence no generator.
        count += frame.f_code is STEP_WRAPPER_CODE
        frame = frame.f_back
    return count
