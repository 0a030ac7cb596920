"""Keep track of which parameters are trained, and which optimizer step last changed each."""

import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan.numeric.measure import Extent, extent_of, non_finite, start_norms
from torchsan.probe import core
from torchsan.probe.code.frames import Site, site_of
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.loop.readings import Readings

RECENT_STEPS = 8


class Update(NamedTuple):
    optimizer: Optimizer
    site: Site | None
    step: int

    def could_have_spoiled(self, weight: Tensor) -> bool:
        return bool(spoiled_state(self.optimizer, weight)) or vanishing_eps(self.optimizer, weight) is not None


class Updates:
    def __init__(self) -> None:
        self._latest: weakref.WeakKeyDictionary[Optimizer, tuple[Site | None, int]] = weakref.WeakKeyDictionary()
        self._bad_from_the_start: set[int] = set()

    def before_step(self, optimizer: Optimizer) -> None:
        """Have the weights of an optimizer that has never stepped measured, in the step's one reading."""

        def note(values: list[float]) -> None:
            self._bad_from_the_start.update(map(id, non_finite(weights, norms.arrange(values))))

        if not self.has_stepped(optimizer):
            norms = start_norms(weights := parameters_of(optimizer))
            core.of_episode(Readings).hand_in(norms.vectors, note)

    def has_stepped(self, optimizer: Optimizer) -> bool:
        return optimizer in self._latest

    def note_step(self, optimizer: Optimizer) -> None:
        self._latest[optimizer] = site_of(sys._getframe(5)), core.step_number()

    def recent(self) -> list[Optimizer]:
        """Return the optimizers that have stepped lately, and so not those of an earlier stage or trial."""
        return [each for each, (_, step) in self._latest.items() if step >= core.step_number() - RECENT_STEPS]

    def latest_of(self, weight: Tensor) -> Update | None:
        updates = (Update(optimizer, *latest) for optimizer, latest in list(self._latest.items()))
        own = (update for update in updates if any(each is weight for each in parameters_of(update.optimizer)))
        return max(own, key=lambda update: update.step, default=None)

    def was_finite(self, weight: Tensor) -> bool:
        return id(weight) not in self._bad_from_the_start

    def spoiled_weights(self, *optimizers: Optimizer) -> list[Tensor]:
        """Return the weights that have gone non-finite, or whose state has, which may freeze them for good."""
        owners: dict[int, Tensor] = {}
        tensors = []
        for optimizer in optimizers or list(self._latest):
            is_stock = _is_stock(optimizer)
            for weight in filter(self.was_finite, parameters_of(optimizer)):
                for tensor in (weight, *_state_of(optimizer, weight).values()) if is_stock else (weight,):
                    owners[id(tensor)] = weight
                    tensors.append(tensor)
        return [owners[id(tensor)] for tensor in non_finite(tensors)]


def group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    return next((group for group in optimizer.param_groups if any(each is weight for each in group["params"])), {})


def spoiled_state(optimizer: Optimizer, weight: Tensor) -> list[str]:
    return [name for name, tensor in _state_of(optimizer, weight).items() if non_finite([tensor])]


def state_extents(optimizer: Optimizer, weight: Tensor) -> list[tuple[str, Extent]]:
    return [(name, extent_of(tensor)) for name, tensor in _state_of(optimizer, weight).items()]


def vanishing_eps(optimizer: Optimizer, weight: Tensor) -> float | None:
    """The optimizer's `eps`, if it is 0 in the parameter's dtype."""
    eps, limits = group_of(optimizer, weight).get("eps"), torch.finfo(weight.dtype)
    return eps if isinstance(eps, int | float) and eps <= limits.smallest_normal * limits.eps / 2 else None


def _state_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Return a weight's state in one of torch's own optimizers. Others may keep an infinity on purpose."""
    state = optimizer.state.get(weight, {}) if _is_stock(optimizer) else {}
    return {name: held for name, held in state.items() if isinstance(held, Tensor) and held.shape == weight.shape}


def _is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")
