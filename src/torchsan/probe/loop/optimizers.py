"""Observe optimizers and schedulers: their steps, and the lines that made them and placed their state."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchsan.compat.compiler import frame_callback
from torchsan.compat.internals import STEP_WRAPPER_CODE
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.faults import ParametersRejected, report_fault
from torchsan.probe.events.loop import (
    BeforeUpdate,
    OptimizerCreated,
    OtherThreadStepped,
    SchedulerStepped,
    Step,
    StepCalled,
)
from torchsan.probe.guard import contained, guarded
from torchsan.probe.loop import function_mode
from torchsan.probe.loop.constructions import outside_constructors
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
    thread: threading.Thread | None = None
    """The thread that made it, or last stepped it."""
    is_wrapped: bool = False
    """It has stepped inside another's step, which is the one that counts."""
    is_inherited: bool = False
    """It belongs to the process that this one was forked from."""

    def is_watched(self, trainer: threading.Thread | None) -> bool:
        is_others = trainer and self.thread and self.thread is not trainer and self.thread.is_alive()
        return not (is_others or self.is_inherited)


class _Histories(weakref.WeakKeyDictionary[Optimizer, History]):
    pass


@dataclass
class StepCount:
    steps: int = 0


class _StepCounts(weakref.WeakKeyDictionary[Optimizer, StepCount]):
    pass


class _CompiledSteps:
    """Gets an attribute for each optimizer that steps. Compiled code repeats such a store, with no guard or break."""


_compiled_steps = _CompiledSteps()


def step_count_of(optimizer: Optimizer) -> StepCount:
    """Return the running count of the optimizer's steps in this episode."""
    counts = core.current.episode.state[_StepCounts]
    return counts.get(optimizer) or counts.setdefault(optimizer, StepCount())


def all_optimizers() -> list[Optimizer]:
    """Return the optimizers whose weights and gradients may be read: none of another thread or process."""
    histories, trainer = core.current.state[_Histories], core.current.episode.state[Progress].trainer
    entries = histories.data.copy().items()  # type: ignore[attr-defined]  # Another thread may add one.
    return [optimizer for held, its in entries if (optimizer := held()) is not None and its.is_watched(trainer)]


def take_compiled_steps() -> list[Optimizer]:
    """Return the optimizers that have stepped within compiled code since the last call. A wrapped one is left out."""
    stepped = [each for each in all_optimizers() if vars(_compiled_steps).pop(str(id(each)), False)]
    return list({tuple(map(id, parameters_of(each)[:1])): each for each in stepped}.values())


def history_of(optimizer: Optimizer) -> History:
    return core.current.state[_Histories].get(optimizer) or History()


def has_gradient(tensor: torch.Tensor) -> bool:
    return (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None


def parameters_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    weights: list[torch.Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            weights += group["params"]
    return weights


def install(patches: Patches) -> None:
    patches.wrap(Optimizer, "__init__", _init)
    patches.wrap(Optimizer, "add_param_group", _add_param_group)
    patches.wrap(Optimizer, "load_state_dict", _load_state_dict)
    patches.wrap(LRScheduler, "__init__", _schedule)
    for scheduler in LRScheduler, ReduceLROnPlateau:
        patches.wrap(scheduler, "step", _step_scheduler)
    patches.on_undo(register_optimizer_step_post_hook(_after_step).remove)
    _wrap_steps(patches)
    core.current.after_fork.append(_disown)


def _disown() -> None:
    for history in core.of_probe(_Histories).values():
        history.is_inherited = True


def _init(original: Callable[..., None], self: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    vars(_compiled_steps).pop(str(id(self)), None)  # An earlier optimizer may have had this id.
    stack, progress = outside_constructors(self, user_stack()), core.of_episode(Progress)
    core.of_probe(_Histories)[self] = History(stack, Placement("constructor", stack), thread=progress.working_thread())
    if not progress.is_in_other_thread():
        progress.note_optimizer(stack)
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

    def run(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs) if mode is None else function_mode.watched(mode, original, *args, **kwargs)
        bus.publish(BeforeUpdate(optimizer))
        return loss

    return functools.update_wrapper(guarded(run, closure), closure)


@contained
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or frame_callback() is not None:
        setattr(_compiled_steps, str(id(optimizer)), True)
        return
    if torch.compiler.is_compiling() or bus.is_muted():
        return
    histories, progress = core.current.state[_Histories], core.of_episode(Progress)
    history = histories.get(optimizer) or histories.setdefault(optimizer, History())
    history.thread, history.is_inherited = progress.working_thread(), False
    if history.placement is None or history.placement.by == "constructor":
        history.placement = Placement("first step", user_stack())
    if _steps_running() > 1:  # An optimizer that wraps or extends another steps both, and that is one step.
        history.is_wrapped = True
        return
    if progress.is_in_other_thread():
        bus.publish(OtherThreadStepped())
    elif not is_hidden():
        episode = core.current.episode
        episode.steps += 1
        step_count_of(optimizer).steps += 1
        if episode.steps.bit_count() == 1:
            bus.refresh()
        bus.publish(Step(optimizer, episode.steps))
        progress.end_step()


def _steps_running() -> int:
    frame: FrameType | None = sys._getframe(2)
    count = 0
    while frame is not None:  # Runs in every step, hence no generator.
        count += frame.f_code is STEP_WRAPPER_CODE
        frame = frame.f_back
    return count
