"""Follow the training loop, and mark the values that every setting has: data, loss, gradients and weights."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from torchsan.compat.interception import (
    Unobserved,
    hide_from_compiler,
    is_inside_transform,
    is_plain_tensor,
)
from torchsan.compat.internals import contents_of, is_in_backward
from torchsan.diff.fingerprints import mark
from torchsan.diff.recorder import Recorder
from torchsan.diff.whereabouts import user_site
from torchsan.probe import bus
from torchsan.probe.happenings import OptimizerCreated, Step
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in
from torchsan.recordings import MarkKind, Phase

PHASES = {
    MarkKind.FIRST_WEIGHTS: Phase.INIT,
    MarkKind.BATCH: Phase.DATA,
    MarkKind.INPUT: Phase.DATA,
    MarkKind.LOSS: Phase.FORWARD,
    MarkKind.GRADIENTS: Phase.BACKWARD,
    MarkKind.WEIGHTS: Phase.OPTIMIZER,
}
MOST_TENSORS = 4
"""Of a batch, or of a model's arguments."""


class Milestones:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._journal, self._where = recorder, recorder.journal, recorder.where
        self._marked: dict[MarkKind, int] = {}
        self._differentiated_in = -1

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "__call__", self._call_module)
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        bus.subscribe(patches, OptimizerCreated, self._on_optimizer)
        bus.subscribe(patches, Step, self._after_step)

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        thread = self._where.thread
        self._enter_module(args, kwargs)
        thread.module_depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            thread.module_depth -= 1

    def _enter_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._where.thread.module_depth or self._where.is_loading or is_in_backward():
            return
        if threading.current_thread() is threading.main_thread():
            with self._recorder.guard:
                self._recorder.begin_forward()
                if self._is_first(MarkKind.INPUT):
                    self._mark_each(MarkKind.INPUT, (args, kwargs))

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        thread = self._where.thread
        was_loading, thread.is_loading = thread.is_loading, True
        try:
            batch = original(iterator)
        finally:
            thread.is_loading = was_loading
        # A thread that reads ahead fetches each batch in no fixed step.
        if threading.current_thread() is threading.main_thread() and self._is_first(MarkKind.BATCH):
            with self._recorder.guard:
                self._mark_each(MarkKind.BATCH, batch)
        return batch

    def _backward(self, original: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note_loss(tensors)
        original(tensors, *args, **kwargs)

    def _note_loss(self, tensors: Any) -> None:
        self._differentiated_in = self._where.step
        with self._recorder.guard, Unobserved():
            losses = [tensor for tensor in _readable(tensors_in(tensors)) if tensor.numel() == 1]
            if losses and not is_in_backward() and self._is_first(MarkKind.LOSS):
                loss = losses[0].real.item()
                self._journal.add_loss(self._where.step, loss if math.isfinite(loss) else None)
                self._mark(MarkKind.LOSS, losses[:1])

    def _on_optimizer(self, _: OptimizerCreated) -> None:
        if not self._where.has_optimizer:
            self._where.has_optimizer, self._where.stage = True, Phase.DATA

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._begin_update(optimizer)

    def _begin_update(self, optimizer: Optimizer) -> None:
        self._where.stage = Phase.OPTIMIZER
        with self._recorder.guard, Unobserved():
            if self._where.step == 0 and self._is_first(MarkKind.FIRST_WEIGHTS):
                self._mark(MarkKind.FIRST_WEIGHTS, _weights(optimizer))
            # With a closure, the step has yet to compute them.
            if self._differentiated_in == self._where.step and self._is_first(MarkKind.GRADIENTS):
                self._mark(MarkKind.GRADIENTS, (p.grad for p in _weights(optimizer) if p.grad is not None))

    def _after_step(self, step: Step) -> None:
        with self._recorder.guard, Unobserved():
            self._mark(MarkKind.WEIGHTS, _weights(step.optimizer))
            self._recorder.end_step()

    def _is_first(self, kind: MarkKind) -> bool:
        """Later ones in a step may follow from the first, as when a model feeds on its own output."""
        is_first, self._marked[kind] = self._marked.get(kind) != self._where.step, self._where.step
        return is_first

    def _mark_each(self, kind: MarkKind, values: Any) -> None:
        with Unobserved():
            for tensor in [tensor for tensor in tensors_in(values) if tensor.grad_fn is None][:MOST_TENSORS]:
                self._mark(kind, [tensor])

    def _mark(self, kind: MarkKind, tensors: Iterable[Tensor]) -> None:
        journal = self._journal
        if journal.summary.fingerprinted_steps is None:
            place = journal.place(kind, PHASES[kind], user_site())
            journal.marks.append(mark(kind, place, len(journal.calls), _readable(tensors)))


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _readable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Of a sharded tensor, this rank's part."""
    parts = (next(iter(contents_of(tensor)), tensor) for tensor in tensors if not is_lazy(tensor))
    return [] if is_inside_transform() else [part for part in parts if is_plain_tensor(part) and _has_memory(part)]


def _has_memory(tensor: Tensor) -> bool:
    """FSDP frees the memory behind parameters that keep their shape."""
    return tensor.untyped_storage().nbytes() > 0


for _function in Milestones._enter_module, Milestones._note_loss, Milestones._begin_update, Milestones._after_step:
    hide_from_compiler(_function)
