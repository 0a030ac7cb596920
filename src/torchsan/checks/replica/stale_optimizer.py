"""The optimizer does not hold the parameters being trained."""

import weakref

import torch

from torchsan.checks.check import on
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.replica import STALE_OPTIMIZER
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.landmarks import latest
from torchsan.probe.frames import user_stack
from torchsan.probe.happenings import Step
from torchsan.probe.optimizers import all_optimizers, creation_of


class StaleOptimizer:
    def __init__(self) -> None:
        self._has_worked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    @on(Step)
    def stepped(self, step: Step) -> Finding | None:
        optimizer, model = step.optimizer, latest.model()
        if rank.current is None or model is None or optimizer in self._has_worked:
            return None
        if any(parameter.grad is not None for parameter in _parameters(optimizer)):
            self._has_worked.add(optimizer)
            return None
        held = {id(parameter) for other in all_optimizers() for parameter in _parameters(other)}
        trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
        if not trained or any(id(parameter) in held for parameter in trained):
            return None
        return Finding(
            STALE_OPTIMIZER,
            (
                f"`{type(optimizer).__name__}` holds none of the parameters that get "
                "gradients, so the model does not learn"
            ),
            cause=label(next(iter(creation_of(optimizer)), None), "takes parameters that the model no longer uses"),
            symptom=label(next(iter(user_stack()), None), "changes nothing"),
            fix="build the optimizer after the model has been sharded or wrapped",
        )


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
