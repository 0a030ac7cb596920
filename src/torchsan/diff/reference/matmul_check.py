"""Pass a large matrix product without computing it again, by Freivalds' method: (AB)r must equal A(Br)."""

import functools
import math

import torch
from torch import Tensor

from torchsan.diff.reference import tolerance
from torchsan.diff.reference.op_call import OpCall, widened
from torchsan.diff.reference.referee import extent

LEAST_WORK = 1 << 22


def norm_if_right(case: OpCall, wide: OpCall, result: Tensor) -> float | None:
    """Return the result's norm if it is a large product that passes the test, and otherwise None."""
    values = wide.values
    if case.op.name not in ("aten::mm", "aten::addmm") or "alpha" in values or "beta" in values:
        return None
    left, right = values["mat1" if "mat1" in values else "self"], values["mat2"]
    if left.numel() * right.size(1) < LEAST_WORK or not result.is_floating_point():
        return None
    if tolerance.rounding_of(case, result) > tolerance.SINGLE:
        return None
    got, weights = widened(result), _weights(right.size(1))
    gaps = got.mv(weights).sub_(left.mv(right.mv(weights)))
    if "mat1" in values:
        bias = values["self"]
        gaps -= bias.expand(*bias.shape[:-1], len(weights)) @ weights
    allowed = extent(got) * tolerance.relative(case, result, tolerance.SINGLE)
    if not extent(gaps) <= allowed < math.inf:
        return None
    flat = got.reshape(-1)
    return math.sqrt(flat.dot(flat).item())


@functools.lru_cache(maxsize=64)
def _weights(length: int) -> Tensor:
    """Return weights of either sign and at least 1, so that errors neither shrink nor cancel but by chance."""
    noise = (torch.arange(length, dtype=torch.float64).add(1000).square() % 65521).sin()
    return noise / 2 + noise.sign()
