"""Follow the training loop, and mark the values that every setting has: data, loss, gradients and weights."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import dataloader
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.compat.interception import Unobserved, hide_from_compiler
from torchsan.compat.internals import TensorBase, is_in_backward
from torchsan.diff.cases import widened
from torchsan.diff.fingerprints import mark, mark_of_data, readable
from torchsan.diff.recorder import Recorder
from torchsan.diff.updates import leaves_of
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
LEAST_SCALE = 2**-8
"""A GradScaler that still skips steps at this scale will not find one that works."""


class Milestones:
    def __init__(self, recorder: Recorder, limit: int | None) -> None:
        self._limit = limit
        self._recorder, self._journal, self._where = recorder, recorder.journal, recorder.where
        self._marked: dict[MarkKind, int] = {}
        self._unbounded = WeakIdKeyDictionary()
        """By model: the buffers that were never finite, such as masks."""
        self._differentiated_in = -1
        self._scale = 1.0
        """What a GradScaler has multiplied the next loss by."""
        self._unscaled_recipe = 0
        self._stepping: Optimizer | None = None
        self._passes_in_step = 0
        """Backward passes since that optimizer's `step` was called."""

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "__call__", self._call_module)
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.autograd, "grad", self._grad)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale_loss)
        patches.wrap(torch.amp.GradScaler, "step", self._step_or_skip)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        bus.subscribe(patches, OptimizerCreated, self._on_optimizer)
        bus.subscribe(patches, Step, self._after_step)

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        thread = self._where.thread
        self._enter_module(module, args, kwargs)
        thread.module_depth += 1
        try:
            returned = original(module, *args, **kwargs)
        finally:
            thread.module_depth -= 1
        self._leave_module(module, returned)
        return returned

    def _enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_at_model():
            with self._recorder.guard:
                self._recorder.begin_forward()
                if self._is_first(MarkKind.INPUT):
                    self._mark_each(MarkKind.INPUT, (args, kwargs))
                if module.training and module not in self._unbounded:
                    self._unbounded[module] = _non_finite_buffers(module)

    def _leave_module(self, module: nn.Module, returned: Any) -> None:
        if self._is_at_model():
            self._recorder.outputs.note_returned(returned)
            with self._recorder.guard:
                if module.training and module in self._unbounded:
                    spoiled = _non_finite_buffers(module) - self._unbounded[module]
                    self._journal.check_finite("buffers", math.nan if spoiled else 0.0, self._where.step)

    def _is_at_model(self) -> bool:
        is_inner = self._where.thread.module_depth or self._where.is_loading or is_in_backward()
        return not is_inner and threading.current_thread() is threading.main_thread()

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
        if not torch.compiler.is_compiling():
            self._note_gradients(tensors)

    def _grad(self, original: Callable[..., Any], /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        gradients = original(outputs, inputs, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._note_returned_gradients(inputs, gradients)
        return gradients

    def _note_returned_gradients(self, inputs: Any, gradients: Any) -> None:
        """A script with no optimizer may update by hand from these."""
        if not (self._where.has_optimizer or is_in_backward()) and isinstance(gradients, tuple):
            with self._recorder.guard, Unobserved():
                pairs = [
                    (weight, gradient)
                    for weight, gradient in zip(tensors_in(inputs), gradients, strict=False)
                    if gradient is not None and gradient.shape == weight.shape
                ]
                self._recorder.updates.begin([w for w, _ in pairs], self._where.step, gradients=[g for _, g in pairs])

    def _note_loss(self, tensors: Any) -> None:
        self._differentiated_in, self._where.has_differentiated = self._where.step, True
        scale, self._scale = self._scale, 1.0
        with self._recorder.guard, Unobserved():
            if (loss := _loss_in(tensors)) is None or is_in_backward():
                return
            if scale == 1:
                self._journal.check_finite("loss", loss, self._where.step)
            if self._is_first(MarkKind.LOSS) and (scale == 1 or math.isfinite(loss)):
                self._journal.add_loss(self._where.step, loss / scale if math.isfinite(loss) else None)
                unscaled = torch.scalar_tensor(loss / scale, dtype=torch.float64, device="cpu")
                self._mark(MarkKind.LOSS, [unscaled], self._recipe_of(tensors) if scale == 1 else self._unscaled_recipe)

    def _recipe_of(self, loss: Any) -> int:
        return self._recorder.outputs.recipe_of(tensors_in(loss)[0])

    def _note_gradients(self, tensors: Any) -> None:
        if is_in_backward():
            return
        updates = self._recorder.updates
        with self._recorder.guard, Unobserved():
            self._passes_in_step += 1
            if not self._where.has_optimizer:
                updates.begin(leaves_of(tensors_in(tensors)), self._where.step)
            elif self._stepping is not None and self._passes_in_step == 1:  # In a closure.
                updates.begin(_weights(self._stepping), self._where.step)
            elif self._stepping is not None:
                updates.note_search()

    def _scale_loss(self, original: Callable[..., Any], scaler: torch.amp.GradScaler, /, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled() and not torch.compiler.is_compiling():
            with self._recorder.guard, Unobserved():
                self._journal.check_finite("loss", _loss_in(outputs) or 0.0, self._where.step)
                self._scale, self._unscaled_recipe = TensorBase.item(scaler._scale) or 1.0, self._recipe_of(outputs)
        return scaled

    def _step_or_skip(
        self, original: Callable[..., Any], scaler: torch.amp.GradScaler, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A skipped step counts as one, so that the sides stay on the same batches."""
        step, skipped, returned = self._where.step, self._journal.summary.skipped, original(scaler, *args, **kwargs)
        if self._where.step == step:
            self._recorder.end_step(is_skipped=True)
        with self._recorder.guard, Unobserved():
            if self._journal.summary.skipped > skipped and scaler.get_scale() < LEAST_SCALE:
                self._journal.check_finite("gradients", math.nan, step, Phase.BACKWARD)
        return returned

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
            if self._stepping is not None:  # It wraps or extends this one.
                return
            self._stepping, self._passes_in_step = optimizer, 0
            scale = _left_by_scaler(optimizer, "grad_scale") or 1.0
            self._recorder.updates.begin(_weights(optimizer), self._where.step, scale)
            # With a closure, the step has yet to compute them.
            if self._differentiated_in == self._where.step and scale == 1 and self._is_first(MarkKind.GRADIENTS):
                self._mark(MarkKind.GRADIENTS, (p.grad for p in _weights(optimizer) if p.grad is not None))

    def _after_step(self, step: Step) -> None:
        with self._recorder.guard, Unobserved():
            self._mark(MarkKind.WEIGHTS, _weights(step.optimizer))
            self._stepping = None
            place = self._journal.place(MarkKind.WEIGHTS, Phase.OPTIMIZER, user_site())
            self._recorder.end_step(place, is_skipped=bool(_left_by_scaler(step.optimizer, "found_inf")))
            self._journal.summary.was_stopped = step.count == self._limit

    def _is_first(self, kind: MarkKind) -> bool:
        """Later ones in a step may follow from the first, as when a model feeds on its own output."""
        is_first, self._marked[kind] = self._marked.get(kind) != self._where.step, self._where.step
        return is_first

    def _mark_each(self, kind: MarkKind, values: Any) -> None:
        with Unobserved():
            for tensor in [tensor for tensor in tensors_in(values) if tensor.grad_fn is None][:MOST_TENSORS]:
                self._mark(kind, [tensor])

    def _mark(self, kind: MarkKind, tensors: Iterable[Tensor], recipe: int = 0) -> None:
        journal = self._journal
        if journal.summary.fingerprinted_steps is None:
            place = journal.place(kind, PHASES[kind], user_site())
            make = mark_of_data if PHASES[kind] is Phase.DATA else mark
            journal.marks.append(make(kind, place, len(journal.calls), readable(tensors))._replace(recipe=recipe))


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _non_finite_buffers(model: nn.Module) -> set[str]:
    with Unobserved():
        floats = [(name, part) for name, buffer in model.named_buffers() for part in readable([buffer])]
        return {name for name, part in floats if part.is_floating_point() and not widened(part).isfinite().all()}


def _loss_in(values: Any) -> float | None:
    losses = [tensor for tensor in readable(tensors_in(values)) if tensor.numel() == 1]
    return float(TensorBase.item(losses[0].real)) if losses else None


def _left_by_scaler(optimizer: Optimizer, name: str) -> float | None:
    """A GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip."""
    value = getattr(optimizer, name, None)
    return float(TensorBase.item(value)) if isinstance(value, Tensor) else None


for _function in (
    Milestones._enter_module,
    Milestones._leave_module,
    Milestones._note_loss,
    Milestones._note_gradients,
    Milestones._note_returned_gradients,
    Milestones._begin_update,
    Milestones._after_step,
):
    hide_from_compiler(_function)
