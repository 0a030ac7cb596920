"""Test a random op's draws against their distribution, since float64 cannot say what should have been drawn."""

import math
from typing import NamedTuple

from torch import Tensor

from torchsan.diff.reference.op_call import OpCall

FEWEST = 100
ODDS = 32
"""An honest draw fails one of these tests with a probability of about exp(-32), by Bernstein's inequality."""


class Moments(NamedTuple):
    mean: float
    deviation: float
    reach: float
    """The furthest that a value lies from the mean. For the normal distribution, a scale that makes the bound hold."""
    fourth: float
    """The fourth central moment, in deviations."""


class Implausibility(NamedTuple):
    share: float
    got: str
    expected: str


def implausibility(case: OpCall, drawn: Tensor) -> Implausibility | None:
    """Measure how far the draws' mean and deviation are off, for the ops of initialisation and dropout."""
    moments, count = _moments(case), drawn.numel()
    if moments is None or count < FEWEST or drawn.is_complex() or not moments.deviation > 1e-3 * abs(moments.mean):
        return None
    mean, deviation, reach, fourth = moments
    if not 1e-20 < deviation < 1e20:
        return None
    scores, reach = (drawn.double() - mean) / deviation, reach / deviation
    shift, spread = scores.mean().item(), scores.square().mean().item()
    tests = (
        (abs(shift) / _bound(1, reach, count), "a mean", mean + shift * deviation, mean),
        (
            abs(spread - 1) / _bound(fourth - 1, reach**2, count),
            "a deviation",
            math.sqrt(spread) * deviation,
            deviation,
        ),
    )
    share, name, got, expected = max(tests)
    return Implausibility(share if share < 1e30 else 1e30, f"{name} of {got:.4g}", f"{expected:.4g}")


def _bound(variance: float, reach: float, count: int) -> float:
    return math.sqrt(2 * max(variance, 0.0) * ODDS / count) + reach * ODDS / count + 1e-3


def _moments(case: OpCall) -> Moments | None:
    values = case.values
    if any(True for _ in case.tensors()):  # Each element has a distribution of its own.
        return None
    match case.op.packet:
        case "normal_":
            return Moments(values.get("mean", 0.0), values.get("std", 1.0), 1.5 * values.get("std", 1.0), 3.0)
        case "uniform_":
            low, high = values.get("from", 0.0), values.get("to", 1.0)
            return Moments((low + high) / 2, (high - low) / math.sqrt(12), (high - low) / 2, 1.8)
        case "bernoulli_" if 0 < (chance := values.get("p", 0.5)) < 1:
            variance = chance * (1 - chance)
            return Moments(chance, math.sqrt(variance), max(chance, 1 - chance), 1 / variance - 3)
    return None
