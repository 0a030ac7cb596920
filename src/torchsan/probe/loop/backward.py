"""Observe backward passes, and the scaling and clearing of gradients."""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan.compat.internals import is_in_backward
from torchsan.probe import bus, core
from torchsan.probe.code.frames import site_of
from torchsan.probe.events.faults import report_fault
from torchsan.probe.events.loop import (
    Backward,
    BackwardEnded,
    BackwardFailed,
    GradientsReturned,
    LossScaled,
    ScalerStepped,
    ZeroGrad,
)
from torchsan.probe.loop import optimizers
from torchsan.probe.loop.function_mode import unwatched
from torchsan.probe.loop.progress import Phase, Progress, is_hidden, thread
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_among

NOT_A_SCALAR = "grad can be implicitly created only for scalar outputs"
SHARDED_SCALER = "torch.distributed.fsdp.sharded_grad_scaler"
MOST_PASSES_IN_STEP = 64
"""After this many backward passes the schedule moves on, even if no optimizer steps."""


class _Scalers(weakref.WeakSet[torch.amp.GradScaler]):
    pass


def all_scalers() -> list[torch.amp.GradScaler]:
    return list(core.of_probe(_Scalers))


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "backward", _backward)
    for owner in Optimizer, nn.Module:
        patches.wrap(owner, "zero_grad", _zero_grad)
    patches.wrap(torch.amp.GradScaler, "__init__", _make_scaler)
    patches.wrap(torch.amp.GradScaler, "scale", _scale)
    patches.after_import({SHARDED_SCALER: lambda module: patches.wrap(module.ShardedGradScaler, "scale", _scale)})
    patches.wrap(torch.amp.GradScaler, "step", _step_scaler)
    if bus.is_wanted(GradientsReturned):
        patches.wrap(torch.autograd, "grad", _grad)


def _backward(
    original: Callable[..., None], /, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> None:
    if is_hidden() or is_in_backward() or bus.is_muted() or not (progress := core.of_episode(Progress)).claim():
        return original(tensors, grad_tensors, *args, **kwargs)
    backward = Backward(tensors_among([tensors]), grad_tensors)
    progress.phase = Phase.BACKWARD
    progress.backward_passes += 1
    progress.passes_in_step += 1
    progress.go_on_training()
    bus.publish(backward)
    try:
        unwatched(original, tensors, grad_tensors, *args, **kwargs)
    except RuntimeError as error:
        can_go_on = NOT_A_SCALAR in str(error) and isinstance(tensors, Tensor)
        if not report_fault(BackwardFailed.of(error, backward, can_go_on=can_go_on)):
            raise
        unwatched(lambda: original(tensors.mean(), grad_tensors, *args, **kwargs))
    progress.phase = Phase.UPDATE
    progress.end_pass(site_of(sys._getframe(1)))
    bus.publish(BackwardEnded(backward, trainers := optimizers.all_optimizers()))
    if progress.passes_in_step >= MOST_PASSES_IN_STEP or not trainers:
        progress.end_step()
    return None


def _grad(original: Callable[..., Any], /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if thread.is_in_grad:  # A function mode calls it again.
        return original(outputs, inputs, *args, **kwargs)
    inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
    try:
        thread.is_in_grad = True
        gradients = original(outputs, inputs, *args, **kwargs)
    finally:
        thread.is_in_grad = False
    if not (is_hidden() or is_in_backward() or bus.is_muted()):
        progress = core.of_episode(Progress)
        follows_forward = progress.calls_in_pass > 0  # The further rows of a Jacobian do not.
        progress.end_pass(site_of(sys._getframe(1)))
        bus.publish(GradientsReturned(inputs, gradients, outputs))
        if follows_forward and not optimizers.all_optimizers():
            progress.end_step()
    return gradients


def _zero_grad(original: Callable[..., None], owner: Optimizer | nn.Module, /, *args: Any, **kwargs: Any) -> None:
    if not is_hidden():
        bus.publish(ZeroGrad(owner))
    unwatched(original, owner, *args, **kwargs)


def _make_scaler(original: Callable[..., None], scaler: torch.amp.GradScaler, /, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    core.of_probe(_Scalers).add(scaler)


def _scale(original: Callable[..., Any], scaler: torch.amp.GradScaler, /, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if not is_hidden() and scaler.is_enabled():
        bus.publish(LossScaled(scaler, outputs))
    return scaled


def _step_scaler(original: Callable[..., Any], scaler: torch.amp.GradScaler, /, *args: Any, **kwargs: Any) -> Any:
    if is_hidden():
        return original(scaler, *args, **kwargs)
    steps, returned = core.steps_done(), original(scaler, *args, **kwargs)
    bus.publish(ScalerStepped(scaler, has_called_optimizer=core.steps_done() != steps))
    return returned
