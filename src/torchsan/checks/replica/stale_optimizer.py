"""The optimizer does not hold the parameters being trained."""

import weakref

import torch

from torchsan.checks.check import on
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.replica import STALE_OPTIMIZER
from torchsan.probe import core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.core import When
from torchsan.probe.events.loop import BeforeUpdate
from torchsan.probe.loop.optimizers import all_optimizers, history_of, parameters_of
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
        held = set(map(id, parameters_of(*all_optimizers())))
        trained = list(filter(_has_gradient, model.parameters()))
        if not trained or any(id(parameter) in held for parameter in trained):
            return None
        return Finding(
            STALE_OPTIMIZER,
            (
                f"`{type(optimizer).__name__}` holds none of the parameters that get "
                "gradients, so the model does not learn"
            ),
            cause=label(
                next(iter(history_of(optimizer).created), None), "takes parameters that the model no longer uses"
            ),
            symptom=label(next(iter(user_stack()), None), "changes nothing"),
            fix="build the optimizer after the model has been copied, replaced, sharded or wrapped",
        )


def _has_gradient(parameter: torch.Tensor) -> bool:
    return (parameter.is_leaf or parameter.retains_grad) and parameter.grad is not None
