"""A call of GradScaler is missing, repeated or out of order."""

import sys

import torch
from torch.optim import Optimizer

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label, label_at
from torchsan.findings import Finding
from torchsan.findings.rules.autograd import SCALER_OUT_OF_ORDER
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, site_of
from torchsan.probe.events.faults import Failure
from torchsan.probe.events.loop import Backward, ScalerStepped, Step, ZeroGrad
from torchsan.probe.loop.backward import all_scalers
from torchsan.probe.loop.optimizers import history_of

NO_UPDATE = ScalerStepped, "`update` is missing after the scaler's `step`", "call `scaler.update()` after it"
ORDER: dict[str, tuple[type | None, str, str]] = {
    "step() has already been called since the last update()": NO_UPDATE,
    "unscale_() is being called after step()": NO_UPDATE,
    "unscale_() has already been called": (
        None,
        "the gradients are unscaled twice for one update",
        "unscale and clip once, after the last backward pass, and end each step with `scaler.update()`",
    ),
    "but _scale is None": (Backward, "the loss is not scaled", "call `scaler.scale(loss).backward()`"),
    "No inf checks were recorded prior to update": (
        Step,
        "`update` comes with no `step` of the scaler's before it",
        "step with `scaler.step(optimizer)`, and update only when it has stepped",
    ),
    "No inf checks were recorded for this optimizer": (
        ZeroGrad,
        "the scaler steps an optimizer that has no gradients",
        "give it the weights that the loss depends on, and clear their gradients only after the step",
    ),
}
"""By a part of the error's text: the event whose latest line is the cause, the message and the fix."""


class ScalerOrder:
    def __init__(self) -> None:
        self._latest: dict[type | None, Site | None] = {}
        """The latest line of each kind of event. The latest of all comes last."""

    @on(Backward, Step, ZeroGrad, ScalerStepped)
    @bus.only_while(lambda _: core.current.episode.pace or all_scalers())
    def mark(self, event: object) -> None:
        self._latest.pop(type(event), None)
        self._latest[type(event)] = site_of(sys._getframe())

    @on(Failure)
    def refused(self, failure: Failure) -> Finding | None:
        known = next((entry for text, entry in ORDER.items() if text in str(failure.error)), None)
        if known is None or not failure.scene.selves(torch.amp.GradScaler):
            return None
        kind, message, fix = known
        is_stale = kind in (Step, ZeroGrad) and next(reversed(self._latest), None) is not kind
        cause = None if is_stale else label(self._latest.get(kind), "this call is wrong, or lacks one beside it")
        if is_stale and isinstance(optimizer := failure.scene.frames[0][0].f_locals.get("optimizer"), Optimizer):
            cause = label_at(history_of(optimizer).created, "none of these weights has a gradient")
        return finding(SCALER_OUT_OF_ORDER, failure.scene, message, cause=cause, symptom="is refused", fix=fix)
