"""Estimate in float64 what a rounding of the inputs would do to a result that looks wrong."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchsan.diff.reference.op_call import OpCall, is_inexact, map_tensors
from torchsan.diff.reference.tolerance import largest

TRIALS = 6
TINY = 1e-11
ROUNDINGS = 4
HUGE = 1e300
FRACTIONS = {
    "multilabel_margin_loss_backward": ("is_target",),
    "binary_cross_entropy": ("self", "target"),
    "binary_cross_entropy_backward": ("self", "target"),
}


def responses(wide: OpCall, number: int, expected: Tensor, rounding: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Ever better estimates, for each element of one result, of its slope and of its reach.

    The slope is the change for each unit of relative change in the inputs. The reach is the change that a few
    roundings cause. Where it dwarfs the slope, the element sits on an edge such as a hinge or a tie, and either side
    of that is right.
    """
    generator = torch.Generator().manual_seed(0)
    step = ROUNDINGS * rounding
    breaks_ties = not is_inexact(expected.dtype) and not wide.op.is_pointwise
    slope = torch.zeros(expected.shape, dtype=torch.float64)
    reach = _change(_with_rounded_numbers(wide, rounding), number, expected) if _has_numbers(wide) else slope

    def change(directions: dict[int, Tensor | None], size: float) -> Tensor:
        nudged = wide.mapped(lambda tensor: _nudged(tensor, directions.get(id(tensor)), size, breaks_ties))
        for name, value in wide.values.items():
            # 1 is added to a grid before anything else.
            if (name == "grid" or wide.op.factorises) and (shift := directions.get(id(value))) is not None:
                nudged.values[name] += size * shift * (1.0 if name == "grid" else largest(value))
        # A flag or a probability of just over 1 is refused, and then the other inputs would go untried.
        for name in nudged.values.keys() & FRACTIONS.get(wide.op.packet, ()):
            nudged.values[name] = nudged.values[name].clamp(0, 1)
        return _change(nudged, number, expected)

    for _ in range(TRIALS):
        directions = {id(tensor): _direction(tensor, generator) for tensor in wide.tensors()}
        near, far = change(directions, TINY) / TINY, change(directions, step)
        slope = torch.maximum(slope, torch.where(near * step <= 2 * far, near, 0.0).nan_to_num_(0.0, 0.0))
        reach = torch.maximum(reach, far)
        yield slope, reach
        reach = torch.maximum(reach, change(directions, -step))
    yield slope, reach


def contested(wide: OpCall, expected: Tensor) -> Tensor | None:
    """The elements that a scatter writes more than once, or that lie between two pixels. Any of those may win."""
    op, values = wide.op, wide.values
    if "upsample_nearest" in op.packet:
        return _between_pixels(wide, expected)
    if not op.scatters or values.get("accumulate"):
        return None
    counts = torch.zeros(values["self"].shape, dtype=torch.int64)
    if "indices" in values:
        torch.ops.aten.index_put_(counts, values["indices"], torch.ones((), dtype=torch.int64), True)
    elif op.stem == "scatter":
        counts.scatter_add_(values["dim"], values["index"], torch.ones_like(values["index"]))
    elif op.stem == "index_copy":
        counts.index_add_(values["dim"], values["index"], torch.ones(values["source"].shape, dtype=torch.int64))
    else:
        counts.put_(values["index"], torch.ones_like(values["index"]), accumulate=True)
    return counts > 1


def _between_pixels(wide: OpCall, expected: Tensor) -> Tensor:
    values, found = wide.values, torch.zeros(expected.shape, dtype=torch.bool)
    names = [name for name in wide.op.names if name.startswith("scales")]
    before = (values.get("input_size") or values["self"].shape)[2:]
    for name, old, new in zip(names, before, values["output_size"], strict=True):
        scale = values.get(name) or new / old
        for factor in () if math.log2(scale).is_integer() else (1 - 1e-6, 1 + 1e-6):
            found |= _change(OpCall(wide.op, values | {name: scale * factor}), 0, expected) > 0
    return found


def distance(one: Tensor, other: Tensor) -> Tensor:
    """Return each element's gap: 0 for the same infinity or two NaNs, and infinite where only one is non-finite."""
    if not is_inexact(one.dtype):
        return (one != other).double()
    is_same = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs().nan_to_num_(torch.inf, torch.inf).masked_fill_(is_same, 0.0)


def _change(case: OpCall, number: int, expected: Tensor) -> Tensor:
    with contextlib.suppress(RuntimeError):  # The nudge left the op's domain.
        if (result := case.reference()[number]) is not None and result.shape == expected.shape:
            return distance(result, expected)
    return torch.zeros(expected.shape, dtype=torch.float64)


def _direction(tensor: Tensor, generator: torch.Generator) -> Tensor | None:
    if tensor.dtype not in (torch.float64, torch.complex128):
        return None
    direction = torch.empty(tensor.shape, dtype=torch.float64).uniform_(-0.5, 0.5, generator=generator)
    return direction.add_(direction.sign(), alpha=0.5)


def _nudged(tensor: Tensor, direction: Tensor | None, size: float, breaks_ties: bool) -> Tensor:
    if direction is None:
        return tensor
    if breaks_ties and not tensor.is_complex():  # Also those among zeros and among infinities.
        return tensor.clamp(-HUGE, HUGE) * (1 + size * direction) + direction * size / HUGE
    return tensor * (1 + size * direction)


def _has_numbers(wide: OpCall) -> bool:
    return any(type(value) is float or _is_double_number(value) for value in wide.values.values())


def _is_double_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype is torch.float64


def _with_rounded_numbers(wide: OpCall, rounding: float) -> OpCall:
    """Round the call's scalars as its kernel does: for an `x` of 0.1, `x > 0.1` holds only in float64."""
    dtypes = (torch.bfloat16, torch.float16)
    dtype = next((dtype for dtype in dtypes if torch.finfo(dtype).eps == rounding), torch.float32)

    def rounded(value: Any) -> Any:
        if type(value) is float:
            return torch.scalar_tensor(value, dtype=torch.float64).to(dtype).item()
        return map_tensors(lambda tensor: tensor.to(dtype).double(), value) if _is_double_number(value) else value

    return OpCall(wide.op, {name: rounded(value) for name, value in wide.values.items()})
