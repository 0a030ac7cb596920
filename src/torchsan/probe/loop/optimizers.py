"""Observe optimizers and schedulers: their steps, and the lines that made them and placed their state."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchsan.compat.internals import STEP_WRAPPER_CODE
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.faults import ParametersRejected, report_fault
from torchsan.probe.events.loop import BeforeUpdate, OptimizerCreated, SchedulerStepped, Step, StepCalled
from torchsan.probe.loop import function_mode
from torchsan.probe.loop.progress import Progress, is_hidden
from torchsan.probe.patches import Patches


class Placement(NamedTuple):
    by: str
    stack: Stack


@dataclass
class History:
    """The lines that made an optimizer, last placed its state, and gave it a scheduler."""

    created: Stack = ()
    placement: Placement | None = None
    scheduled: Stack = ()


class _Histories(weakref.WeakKeyDictionary[Optimizer, History]):
    pass


def all_optimizers() -> list[Optimizer]:
    return [optimizer for each in core.current.state[_Histories].keyrefs() if (optimizer := each()) is not None]


def history_of(optimizer: Optimizer) -> History:
    return core.current.state[_Histories].get(optimizer) or History()


def parameters_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


def install(patches: Patches) -> None:
    patches.wrap(Optimizer, "__init__", _init)
    patches.wrap(Optimizer, "add_param_group", _add_param_group)
    patches.wrap(Optimizer, "load_state_dict", _load_state_dict)
    patches.wrap(LRScheduler, "__init__", _schedule)
    for scheduler in LRScheduler, ReduceLROnPlateau:
        patches.wrap(scheduler, "step", _step_scheduler)
    patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)
    _wrap_steps(patches)


def _init(original: Callable[..., None], self: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    stack = user_stack()
    core.of_probe(_Histories)[self] = History(stack, Placement("constructor", stack))
    core.of_episode(Progress).restart()
    bus.publish(OptimizerCreated(self))


def _add_param_group(original: Callable[..., None], self: Optimizer, param_group: dict[str, Any]) -> None:
    try:
        original(self, param_group)
    except ValueError as error:
        computed = [p for p in param_group.get("params", ()) if isinstance(p, torch.Tensor) and not p.is_leaf]
        if not computed or not report_fault(ParametersRejected.of(error, computed)):
            raise
        for tensor in computed:
            tensor.retain_grad()  # An optimizer takes that for a leaf.
        original(self, param_group)


def _load_state_dict(original: Callable[..., None], self: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    core.of_probe(_Histories).setdefault(self, History()).placement = Placement("load_state_dict", user_stack())


def _schedule(original: Callable[..., None], scheduler: LRScheduler, /, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    history_of(scheduler.optimizer).scheduled = user_stack()


def _step_scheduler(original: Callable[..., None], scheduler: LRScheduler, /, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    if not is_hidden() and bus.is_heard(SchedulerStepped):
        bus.publish(SchedulerStepped(scheduler))


def _wrap_steps(patches: Patches) -> None:
    """Wrap each class's `step` once torch has hooked it, so that torch's hooks run outside our function mode too."""
    wrapped: set[type] = set()

    def wrap(kinds: Iterable[type]) -> None:
        for kind in kinds:
            if kind not in wrapped and hasattr(vars(kind).get("step"), "hooked"):
                wrapped.add(kind)
                patches.wrap(kind, "step", _step)

    def hook_step(original: Callable[..., None], optimizer: Optimizer) -> None:
        original(optimizer)
        wrap(type(optimizer).__mro__)

    wrap(_subclasses(Optimizer))
    patches.wrap(Optimizer, "_patch_step_function", hook_step)


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _subclasses(child))]


def _step(original: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    if is_hidden():
        return original(optimizer, *args, **kwargs)
    if bus.is_heard(StepCalled):
        bus.publish(StepCalled(optimizer))
    if args and callable(args[0]):
        args = _observed(optimizer, args[0]), *args[1:]
    elif kwargs and callable(kwargs.get("closure")):
        kwargs["closure"] = _observed(optimizer, kwargs["closure"])
    else:
        bus.publish(BeforeUpdate(optimizer))
    return function_mode.unwatched(original, optimizer, *args, **kwargs)


def _observed(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    mode = function_mode.active_mode()

    @functools.wraps(closure)
    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs) if mode is None else function_mode.watched(mode, closure, *args, **kwargs)
        bus.publish(BeforeUpdate(optimizer))
        return loss

    return run


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if is_hidden():
        return
    history = core.current.state[_Histories].setdefault(optimizer, History())
    if history.placement is None or history.placement.by == "constructor":
        history.placement = Placement("first step", user_stack())
    if _steps_running() <= 1:  # An optimizer that wraps or extends another steps both, and that is one step.
        episode = core.current.episode
        episode.steps += 1
        bus.publish(Step(optimizer, episode.steps))
        episode.state[Progress].end_step()


def _steps_running() -> int:
    frame: FrameType | None = sys._getframe(2)
    count = 0
    while frame is not None:  # Runs in every step, hence no generator.
        count += frame.f_code is STEP_WRAPPER_CODE
        frame = frame.f_back
    return count
