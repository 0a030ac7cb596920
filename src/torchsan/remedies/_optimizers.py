"""What the remedies need of an optimizer."""

import torch
from torch.optim import Optimizer


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside Lightning's or Accelerate's wrapper, which runs no hooks of its own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"expected a torch optimizer, not a `{type(optimizer).__name__}`")
    return optimizer


def parameters_of(*optimizers: Optimizer) -> set[torch.Tensor]:
    return {parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]}
