"""The optimizer does not hold the parameters being trained."""

import weakref

import torch

from torchsan.checks.check import on
from torchsan.checks.labels import label, label_at, labels
from torchsan.checks.training.layers import Layers
from torchsan.checks.training.unoptimized import strays_among
from torchsan.findings import Finding
from torchsan.findings.rules.replica import STALE_OPTIMIZER
from torchsan.probe import core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.core import When
from torchsan.probe.events.loop import BeforeUpdate
from torchsan.probe.loop.optimizers import history_of, parameters_of
from torchsan.probe.loop.progress import Progress


class StaleOptimizer:
    def __init__(self) -> None:
        self._has_worked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    @on(BeforeUpdate, when=When.SAMPLED)
    def updating(self, update: BeforeUpdate) -> Finding | None:
        optimizer, model = update.optimizer, core.of_episode(Progress).model
        if model is None or optimizer in self._has_worked:
            return None
        if any(map(_has_gradient, parameters_of(optimizer))):
            self._has_worked.add(optimizer)
            return None
        strays, are_others_held = strays_among(list(model.parameters()))
        if not strays or are_others_held:
            return None
        birth = core.of_episode(Layers).birth_of(strays[0])
        return Finding(
            STALE_OPTIMIZER,
            (
                f"`{type(optimizer).__name__}` holds none of the parameters that get "
                "gradients, so the model does not learn"
            ),
            cause=label(
                next(iter(history_of(optimizer).created), None), "takes parameters that the model no longer uses"
            ),
            trail=labels(label_at(birth.stack, "makes new ones") if birth.is_late else None),
            symptom=label(next(iter(user_stack()), None), "changes nothing"),
            fix="build the optimizer after the model has been copied, replaced, sharded or wrapped",
        )


def _has_gradient(parameter: torch.Tensor) -> bool:
    return (parameter.is_leaf or parameter.retains_grad) and parameter.grad is not None
