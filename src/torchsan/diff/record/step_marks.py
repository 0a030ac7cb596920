"""Follow the training loop, and mark the values that every setting has: data, loss, gradients and weights."""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.compat.interception import Unobserved
from torchsan.compat.internals import TensorBase, loss_scale_of
from torchsan.diff.record.fingerprints import mark, mark_of_data, readable
from torchsan.diff.record.op_location import user_site
from torchsan.diff.record.recorder import OpRecorder
from torchsan.diff.reference.op_call import widened
from torchsan.probe import bus
from torchsan.probe.events.loop import (
    Backward,
    BackwardEnded,
    Batch,
    GradientsReturned,
    LossScaled,
    ModelCall,
    ModelReturned,
    OptimizerCreated,
    ScalerStepped,
    Step,
    StepCalled,
)
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.values import leaves_of, tensors_in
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
"""How many tensors of a batch, or of a model's arguments, are marked."""
LEAST_SCALE = 2**-8
"""A GradScaler that still skips steps at this scale will not find one that works."""


class StepMarks:
    def __init__(self, recorder: OpRecorder, limit: int | None) -> None:
        self._limit = limit
        self._recorder, self._journal, self._where = recorder, recorder.journal, recorder.where
        self._marked: dict[MarkKind, int] = {}
        self._unbounded = WeakIdKeyDictionary()
        """By model: the buffers that were never finite, such as masks."""
        self._differentiated_in = -1
        self._scale = 1.0
        """What a GradScaler has multiplied the next loss by."""
        self._skipped = 0
        self._unscaled_recipe = 0
        self._stepping: Optimizer | None = None
        self._passes_in_step = 0
        """Backward passes since that optimizer's `step` was called."""

    def subscribe(self) -> None:
        listeners: dict[type, Callable[[Any], None]] = {
            Batch: self._on_batch,
            ModelCall: self._enter_model,
            ModelReturned: self._leave_model,
            LossScaled: self._on_scaled,
            Backward: self._note_loss,
            BackwardEnded: self._note_gradients,
            GradientsReturned: self._note_returned_gradients,
            OptimizerCreated: self._on_optimizer,
            StepCalled: self._begin_update,
            Step: self._after_step,
            ScalerStepped: self._on_scaler_step,
        }
        for kind, listener in listeners.items():
            bus.subscribe(kind, listener)

    def _enter_model(self, call: ModelCall) -> None:
        if self._is_model(call):
            with self._recorder.guard:
                self._recorder.begin_forward()
                if self._is_first(MarkKind.INPUT):
                    self._mark_each(MarkKind.INPUT, (call.args, call.kwargs))
                if call.module.training and call.module not in self._unbounded:
                    self._unbounded[call.module] = _non_finite_buffers(call.module)

    def _leave_model(self, returned: ModelReturned) -> None:
        module = returned.call.module
        if self._is_model(returned.call):
            self._recorder.outputs.note_returned(returned.output)
            with self._recorder.guard:
                if module.training and module in self._unbounded:
                    spoiled = _non_finite_buffers(module) - self._unbounded[module]
                    self._journal.check_finite("buffers", math.nan if spoiled else 0.0, self._where.step)

    def _is_model(self, call: ModelCall) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        return call.is_outermost and is_main and not self._where.is_loading

    def _on_batch(self, event: Batch) -> None:
        # A thread that reads ahead fetches each batch in no fixed step.
        if threading.current_thread() is threading.main_thread() and self._is_first(MarkKind.BATCH):
            with self._recorder.guard:
                self._mark_each(MarkKind.BATCH, event.batch)

    def _note_returned_gradients(self, returned: GradientsReturned) -> None:
        """Begin an update: a script with no optimizer may make one by hand from these."""
        if not self._where.has_optimizer and isinstance(returned.gradients, tuple):
            with self._recorder.guard, Unobserved():
                pairs = [
                    (weight, gradient)
                    for weight, gradient in zip(tensors_in(returned.inputs), returned.gradients, strict=False)
                    if gradient is not None and gradient.shape == weight.shape
                ]
                self._recorder.updates.begin([w for w, _ in pairs], self._where.step, gradients=[g for _, g in pairs])

    def _note_loss(self, backward: Backward) -> None:
        tensors = backward.outputs
        self._differentiated_in, self._where.has_differentiated = self._where.step, True
        scale, self._scale = self._scale, 1.0
        with self._recorder.guard, Unobserved():
            if (loss := _loss_in(tensors)) is None:
                return
            if scale == 1:
                self._journal.check_finite("loss", loss, self._where.step)
            if self._is_first(MarkKind.LOSS) and (scale == 1 or math.isfinite(loss)):
                self._journal.add_loss(self._where.step, loss / scale if math.isfinite(loss) else None)
                unscaled = torch.scalar_tensor(loss / scale, dtype=torch.float64, device="cpu")
                self._mark(MarkKind.LOSS, [unscaled], self._recipe_of(tensors) if scale == 1 else self._unscaled_recipe)

    def _recipe_of(self, loss: Any) -> int:
        return self._recorder.outputs.recipe_of(tensors_in(loss)[0])

    def _note_gradients(self, ended: BackwardEnded) -> None:
        updates = self._recorder.updates
        with self._recorder.guard, Unobserved():
            self._passes_in_step += 1
            if not self._where.has_optimizer:
                updates.begin(leaves_of(ended.backward.outputs), self._where.step)
            elif self._stepping is not None and self._passes_in_step == 1:  # In a closure.
                updates.begin(parameters_of(self._stepping), self._where.step)
            elif self._stepping is not None:
                updates.note_search()

    def _on_scaled(self, scaled: LossScaled) -> None:
        with self._recorder.guard, Unobserved():
            self._journal.check_finite("loss", _loss_in(scaled.loss) or 0.0, self._where.step)
            self._scale = TensorBase.item(loss_scale_of(scaled.scaler)) or 1.0
            self._unscaled_recipe = self._recipe_of(scaled.loss)

    def _on_scaler_step(self, stepped: ScalerStepped) -> None:
        """Count a skipped step as one, so that the sides stay on the same batches."""
        if not stepped.has_called_optimizer:
            self._recorder.end_step(is_skipped=True)
        skipped, self._skipped = self._skipped, self._journal.summary.skipped
        with self._recorder.guard, Unobserved():
            if self._skipped > skipped and stepped.scaler.get_scale() < LEAST_SCALE:
                self._journal.check_finite("gradients", math.nan, self._where.step - 1, Phase.BACKWARD)

    def _on_optimizer(self, _: OptimizerCreated) -> None:
        if not self._where.has_optimizer:
            self._where.has_optimizer, self._where.stage = True, Phase.DATA

    def _begin_update(self, called: StepCalled) -> None:
        optimizer = called.optimizer
        self._where.stage = Phase.OPTIMIZER
        with self._recorder.guard, Unobserved():
            if self._where.step == 0 and self._is_first(MarkKind.FIRST_WEIGHTS):
                self._mark(MarkKind.FIRST_WEIGHTS, parameters_of(optimizer))
            if self._stepping is not None:  # It wraps or extends this one.
                return
            self._stepping, self._passes_in_step = optimizer, 0
            scale = _left_by_scaler(optimizer, "grad_scale") or 1.0
            self._recorder.updates.begin(parameters_of(optimizer), self._where.step, scale)
            # With a closure, the step has yet to compute them.
            if self._differentiated_in == self._where.step and scale == 1 and self._is_first(MarkKind.GRADIENTS):
                self._mark(MarkKind.GRADIENTS, (p.grad for p in parameters_of(optimizer) if p.grad is not None))

    def _after_step(self, step: Step) -> None:
        with self._recorder.guard, Unobserved():
            self._mark(MarkKind.WEIGHTS, parameters_of(step.optimizer))
            self._stepping = None
            place = self._journal.place(MarkKind.WEIGHTS, Phase.OPTIMIZER, user_site())
            self._recorder.end_step(place, is_skipped=bool(_left_by_scaler(step.optimizer, "found_inf")))
            self._journal.summary.was_stopped = step.count == self._limit

    def _is_first(self, kind: MarkKind) -> bool:
        """Whether this is the step's first mark of its kind. Later ones may only follow from the first."""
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


def _non_finite_buffers(model: nn.Module) -> set[str]:
    with Unobserved():
        floats = [(name, part) for name, buffer in model.named_buffers() for part in readable([buffer])]
        return {name for name, part in floats if part.is_floating_point() and not widened(part).isfinite().all()}


def _loss_in(values: Any) -> float | None:
    losses = [tensor for tensor in readable(tensors_in(values)) if tensor.numel() == 1]
    return float(TensorBase.item(losses[0].real)) if losses else None


def _left_by_scaler(optimizer: Optimizer, name: str) -> float | None:
    """Read `grad_scale` or `found_inf`, which a GradScaler sets on a fused optimizer to unscale and skip by."""
    value = getattr(optimizer, name, None)
    return float(TensorBase.item(value)) if isinstance(value, Tensor) else None
