"""Put the ranks' parts of a tensor together, and measure how gradients differ."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.tracing.scale.steps import Tensors

ROUNDING, HALF_ROUNDING = 0.005, 0.05
"""The relative difference that proves nothing. Rounding alone is far less, but it can flip a ReLU or a top-k."""
NEGLIGIBLE = 0.02
"""A tensor counts as at least this share of the whole, since a gradient that should be 0 is all rounding."""


class Layout(NamedTuple):
    shapes: dict[int, torch.Size]
    """By rank, for those whose parts are used."""
    dimension: int | None
    """Along which the parts are joined. None if each is a whole copy."""
    shape: torch.Size

    def parts(self, name: str, ranks: list[Tensors]) -> list[Tensor]:
        return [ranks[rank].get(name, torch.zeros(shape, device="cpu")) for rank, shape in self.shapes.items()]

    def join(self, name: str, ranks: list[Tensors]) -> Tensor:
        parts = self.parts(name, ranks)
        if self.dimension is None:
            return parts[0]
        return torch.cat(parts, self.dimension).flatten()[: self.shape.numel()].view(self.shape)  # FSDP pads the end.


def layout_of(name: str, ranks: list[Tensors], shape: torch.Size) -> Layout | None:
    """Find how the ranks hold a tensor: as copies, flat pieces, or slices in the order of the ranks."""
    held = {rank: tensors[name] for rank, tensors in enumerate(ranks) if name in tensors}
    if held and all(part.shape == shape for part in held.values()):
        return Layout(dict.fromkeys(held, shape), None, shape)
    distinct = {r: part for r, part in held.items() if not any(o < r and torch.equal(part, held[o]) for o in held)}
    for chosen in held, distinct, dict(list(held.items())[: len(held) // 2]):  # Data parallelism may copy the shards.
        shapes = {rank: part.shape for rank, part in chosen.items() if part.numel()}
        spare = sum(each.numel() for each in shapes.values()) - shape.numel()
        if shapes and all(len(each) == 1 for each in shapes.values()) and 0 <= spare < min(len(ranks), shape.numel()):
            return Layout(shapes, 0, shape)
        for dimension in range(len(shape) if shapes and not spare else 0):
            others = {(*each[:dimension], *each[dimension + 1 :]) for each in (shape, *shapes.values())}
            if len(others) == 1:
                return Layout(shapes, dimension, shape)
    return None


@dataclass
class Difference:
    gaps: dict[str, float]
    """For each parameter, relative to its size on one GPU."""
    wrong: list[str]
    factor: float | None
    """Set if all that are wrong are this multiple of what one GPU gets."""

    def is_power_of(self, gpus: int) -> bool:
        """Whether the factor comes from the number of GPUs, which chance cannot explain."""
        power = math.log(self.factor or 1, gpus)
        return round(power) != 0 and abs(power - round(power)) < 0.02


def difference(many: Tensors, one: Tensors, tolerance: float, floors: dict[str, float] | None = None) -> Difference:
    least = NEGLIGIBLE * math.hypot(*(float(each.norm()) for each in one.values()))

    def gap(name: str, factor: float = 1) -> float:
        size = max(float(one[name].norm()), least, (floors or {}).get(name, 0))
        distance = float((many[name] / factor - one[name]).norm())
        return distance / size if size else float(distance > 0)

    gaps = {name: gap(name) for name in one}
    wrong = [name for name in one if gaps[name] > tolerance]
    along, squares = (sum(float((side[name] * one[name]).sum().real) for name in wrong) for side in (many, one))
    factor = along / squares if squares and sum(one[name].numel() for name in wrong) > 1 else 0
    is_multiple = factor > 0 and all(gap(name, factor) <= tolerance * min(1, 10 * abs(factor - 1)) for name in wrong)
    return Difference(gaps, wrong, factor if is_multiple else None)
