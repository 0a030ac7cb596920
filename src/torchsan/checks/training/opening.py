"""The opening: the first few steps of each optimizer, in which the checks see every call and every gradient."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.internals import is_transformed, no_torch_function
from torchsan.probe import bus, core
from torchsan.probe.core import When
from torchsan.probe.events.loop import Backward, BackwardEnded, ModelCall, OptimizerCreated, Step, StepByHand
from torchsan.probe.events.program import Crash, Exit
from torchsan.probe.loop.calls import tell, tell_calls
from torchsan.probe.loop.function_mode import MainMode
from torchsan.probe.loop.optimizers import all_optimizers
from torchsan.probe.loop.progress import MOST_OPTIMIZERS
from torchsan.probe.loop.readings import Readings
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import PLAIN_TYPES, storage_of
from torchsan.virtual.ops.computing import Computing

F = TypeVar("F", bound=Callable[..., Any])
STEPS, MOST_STEPS = 4, 12
"""The opening ends when each optimizer has taken the first number of steps, or one of them the second."""
MOST_PASSES, CALLS_IN_PASS = 128, 10_000
MOST_CALLS_WITHOUT_PASS, MOST_UNREAD = 64, 4096
RIPE = 256
"""What has not happened in this many steps is reported without waiting for the end of the run."""


@dataclass
class Review:
    """The time to judge what has been read: after early and sampled steps, and at the end."""

    is_last: bool = False
    is_cut_short: bool = False
    """An error or `--steps` has ended the run."""

    @property
    def is_ripe(self) -> bool:
        """Whether what has not happened by now can be taken never to happen."""
        return self.is_last or core.steps_done() >= RIPE


class Opening:
    def __init__(self) -> None:
        self.is_open, self._has_crashed = True, False
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._passes = self._openings = self._calls = 0
        tell_calls(CALLS_IN_PASS)

    @bus.on(OptimizerCreated)
    def reopen(self, event: OptimizerCreated) -> None:
        self._openings += self._passes > 0
        self._passes, self.is_open = 0, self._openings < MOST_OPTIMIZERS
        self._steps.clear()
        bus.refresh()
        self.go_on_telling(event)

    @bus.on(ModelCall, when=When.FIRST)
    def go_on_telling(self, event: object) -> None:
        is_inference = isinstance(event, ModelCall) and not torch.is_grad_enabled()
        self._calls += not is_inference
        if self.is_open and not is_inference and self._calls < MOST_CALLS_WITHOUT_PASS:
            tell_calls(CALLS_IN_PASS)

    @bus.on(Backward, BackwardEnded)
    @bus.only_while(lambda self: self.is_open)
    def count_pass(self, event: Backward | BackwardEnded) -> None:
        if self.is_open:
            self._passes, self._calls = self._passes + isinstance(event, Backward), 0
            tell_calls(CALLS_IN_PASS)
            if self._passes > (MOST_PASSES if all_optimizers() else STEPS + 1):
                self._close()
                core.of_episode(Readings).read()
                bus.publish(Review())

    @bus.on(Step, StepByHand)
    @bus.only_while(lambda _: is_looking())
    def count_step(self, step: Step | StepByHand) -> None:
        if self.is_open and isinstance(step, Step):
            self._steps[step.optimizer] = count = self._steps.get(step.optimizer, 0) + 1
            if count >= MOST_STEPS or all(self._steps.get(each, 0) >= STEPS for each in all_optimizers()):
                self._close()
        elif self.is_open and step.count >= MOST_STEPS and not all_optimizers():  # With `autograd.grad`.
            self._close()
        if self.is_open or core.current.episode.pace:
            bus.publish(Review())

    @bus.on(Crash, Exit)
    def end(self, event: Crash | Exit) -> None:
        self._has_crashed |= isinstance(event, Crash)
        core.of_episode(Readings).read()
        bus.publish(Review(is_last=True, is_cut_short=self._has_crashed))

    def _close(self) -> None:
        self.is_open, core.current.episode.calls_to_tell = False, 0
        bus.refresh()


def install(patches: Patches) -> None:
    bus.attach(Opening)
    patches.wrap(type(torch.autograd.Variable), "__call__", _make_variable)


def _make_variable(original: Callable[..., Tensor], kind: type, /, *args: Any, **kwargs: Any) -> Tensor:
    """Publish `Variable(x)`, which drops the graph of `x` and which no function mode sees."""
    result = original(kind, *args, **kwargs)
    if not torch.compiler.is_compiling() and core.current.episode.calls_to_tell:
        tell("Variable", args, kwargs, result)
    return result


def early(check: F, *, or_sampled: bool = False) -> F:
    """Run a check only in the opening, and unseen by the script."""

    is_needed = is_looking if or_sampled else is_open

    @bus.only_while(lambda _: is_needed())
    @functools.wraps(check)
    def run(*args: Any) -> Any:
        if is_needed() and core.of_episode(Readings).can_read():
            with no_torch_function():
                return check(*args)
        return None

    return cast(F, run)


def early_or_sampled(check: F) -> F:
    return early(check, or_sampled=True)


def is_open() -> bool:
    return core.current.episode.state[Opening].is_open


def is_looking() -> bool:
    """Whether this is a step of the opening, or a sampled one."""
    return is_open() or bool(core.current.episode.pace)


def sees_calls() -> bool:
    """Whether all calls into torch since the last backward pass have been published."""
    return core.current.episode.calls_to_tell > 0 and not core.of_episode(MainMode).mode.has_gaps


def has_values() -> bool:
    return core.of_probe(Computing).has_values


def is_readable(value: object) -> bool:
    """Whether this is a dense tensor, with values, that belongs to no transform and no subclass."""
    if not isinstance(value, Tensor) or type(value) not in PLAIN_TYPES or value.is_nested or value.is_meta:
        return False
    storage = None if is_transformed(value) or value.is_quantized else storage_of(value)
    return storage is not None and storage.nbytes() > 0 and value.numel() > 0 and has_values()


@contextlib.contextmanager
def measuring() -> Iterator[None]:
    """Compute outside autograd, the function modes and the virtual GPUs."""
    with no_torch_function(), torch.no_grad(), dispatcher.excluded(dispatcher.INNER):
        yield


def read_later(receiver: Callable[..., object], *scalars: Tensor) -> None:
    """Call the receiver with these values at the next reading. Call this while `measuring`."""
    if len(readings := core.of_episode(Readings)) < MOST_UNREAD:  # A script that never trains has no readings.
        readings.hand_in([scalar.float().reshape(1) for scalar in scalars], lambda values: receiver(*values))
