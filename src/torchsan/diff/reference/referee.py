"""Decide whether a result differs from the float64 one by more than rounding explains.

A quick check passes nearly every result. Only the rest pay for the full check, which runs the op several times more.
All arithmetic here is in float64, because the narrower kernels are the ones in doubt.
"""

import ctypes
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.compat.interception import is_plain_tensor
from torchsan.diff.reference import tolerance
from torchsan.diff.reference.conditioning import contested, distance, responses
from torchsan.diff.reference.op_call import OpCall, flattened, is_inexact, on_cpu, tensors_of, widened

SQUARE_OVERFLOWS = 1e16
JUMP = 8
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class ResultPair(NamedTuple):
    """One result of a call."""

    case: OpCall
    wide: OpCall
    number: int
    result: Tensor
    expected: Tensor
    rounding: float


class Ruling(NamedTuple):
    share: float
    """The worst error, as a multiple of what rounding explains."""
    allowed: Tensor
    """The allowed error of each element."""


class WrongElements(NamedTuple):
    outcome: ResultPair
    ruling: Ruling


def fault_in(outcome: ResultPair) -> WrongElements | None:
    if quick_check(outcome) <= 1:
        return None
    ruling = full_check(outcome)
    return WrongElements(outcome, ruling) if ruling.share > 1 else None


def has_single_answer(case: OpCall) -> bool:
    op, values = case.op, case.values
    if op.is_elementwise:
        return True
    is_unordered = values.get("sorted") is False
    has_default_epsilon = "rms_norm" in op.packet and "eps" in op.names and values.get("eps") is None
    rounds_its_bound = op.stem.startswith("logit") and values.get("eps") is not None
    seeks_rounded_maximum = op.packet.endswith("dist_backward") and values["p"] == math.inf
    return not (op.has_many_answers or is_unordered or has_default_epsilon or rounds_its_bound or seeks_rounded_maximum)


def outcomes(
    case: OpCall, wide: OpCall, results: list[Tensor | None], references: list[Tensor | None]
) -> Iterator[ResultPair]:
    """Pair results with their references. Scratch space is skipped, as are indices among which there may be ties."""
    op = case.op
    only_first = len(results) > 1 and (
        op.returns_scratch or (_reads_only_integers(wide) and "foreach" not in op.packet)
    )
    for number, (result, expected) in enumerate(zip(results[:1] if only_first else results, references, strict=False)):
        if result is None or expected is None or not is_plain_tensor(result):
            continue
        if result.shape == expected.shape and result.numel():
            rounding = tolerance.rounding_of(case, result)
            yield ResultPair(
                case, wide, number, result, expected if expected.dtype is torch.float64 else widened(expected), rounding
            )


def _reads_only_integers(case: OpCall) -> bool:
    return not any(is_inexact(tensor.dtype) for tensor in case.tensors())


def run_afresh(case: OpCall, number: int) -> ResultPair | None:
    """Run the call afresh, and pair one result. The reference goes first: the CPU's kernels check their arguments."""
    wide = case.widened()
    references, case = wide.reference(), case.with_fresh_targets()
    found = outcomes(case, wide, case.results(case.op.run(case.values)), references)
    return next((outcome for outcome in found if outcome.number == number), None)


def quick_check(outcome: ResultPair) -> float:
    """The error as a multiple of what dtypes and shapes explain. Above 1, or NaN, it needs the full check."""
    case, wide, _, result, expected, rounding = outcome
    op, is_single = case.op, result.dtype is torch.float32
    if is_single and op.is_elementwise and _have_same_bits(on_cpu(result), expected.float()):
        return 0.0
    gap = widened(result, copy=True)
    if not is_single and _have_same_bits(gap, expected):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    gap -= expected
    floor, relative = tolerance.negligible(result.dtype, op), tolerance.relative(case, result, rounding)
    if op.is_elementwise:
        return extent(gap.div_(_own_scale(outcome).add_(floor))) / relative
    error, scale = extent(gap) / relative, extent(expected) + floor
    if error > scale and op.sums_first and outcome.number == len(op.returns) - 1:
        terms = flattened(wide.tensors()[0]).double()
        scale = max(scale, math.sqrt(terms.dot(terms).item() / result.numel()))
    return error / scale


def full_check(outcome: ResultPair) -> Ruling:
    case, wide, number, result, expected, rounding = outcome
    error = distance(widened(result), expected)
    is_free = _left_open(outcome)
    is_elementwise = case.op.is_elementwise
    short = tolerance.few_roundings(rounding, elementwise=is_elementwise)
    relative = tolerance.relative(case, result, rounding)
    least = short * tolerance.hidden_scale(wide, result) + tolerance.negligible(result.dtype, case.op)
    least += relative * tolerance.offset(wide)
    own = _own_scale(outcome).nan_to_num_(0.0, 0.0) if is_inexact(expected.dtype) else None

    def rule(slope: Tensor, reach: Tensor) -> Ruling:
        if own is None:
            allowed = 0.5 + reach
        else:
            scale = torch.maximum(own, slope)
            smooth = (scale if is_elementwise else scale.max()) * relative + least
            # Several edges may be crossed at once, so a jump does not bound the error.
            allowed = (smooth + 2 * reach).masked_fill_(reach > JUMP * smooth, torch.inf)
        allowed = allowed.masked_fill_(is_free, torch.inf)
        return Ruling(float((error / allowed).nan_to_num_(0.0, torch.inf).max()), allowed)

    ruling = rule(*[torch.zeros_like(error)] * 2)
    trials = responses(wide, number, expected, rounding)
    while ruling.share > 1 and (response := next(trials, None)):
        ruling = rule(*response)
    return ruling


def extent(tensor: Tensor) -> float:
    """The largest magnitude."""
    low, high = torch.aminmax(tensor if tensor.is_contiguous() else flattened(tensor))
    return max(high.item(), -low.item())


def _own_scale(outcome: ResultPair) -> Tensor:
    scale = outcome.expected.abs()
    if outcome.case.op.adds_to_first and (firsts := tensors_of(outcome.wide.values["self"])):
        scale += firsts[outcome.number].abs()
    return scale


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    if one.dtype is other.dtype and one.is_contiguous() and other.is_contiguous():
        return not _memcmp(one.data_ptr(), other.data_ptr(), one.nbytes)  # Five times as fast as `torch.equal`.
    return torch.equal(one, other)


def _left_open(outcome: ResultPair) -> Tensor:
    """The elements for which float64 does not settle what is right."""
    is_open = ~outcome.expected.isfinite()
    if is_inexact(dtype := outcome.result.dtype):
        limit = torch.finfo(dtype).max
        inputs = [tensor for tensor in outcome.wide.tensors() if is_inexact(tensor.dtype)]
        largest = max(map(tolerance.largest, inputs), default=0.0)
        if largest > math.sqrt(limit) / 100 or dtype.is_complex or any(tensor.isnan().any() for tensor in inputs):
            is_open |= ~widened(outcome.result).isfinite()  # A product or a sum on the way may overflow.
        is_open |= outcome.case.op.squares and largest > SQUARE_OVERFLOWS
        is_open |= outcome.expected.abs() > limit / 2
    elif not all(tensor.isfinite().all() for tensor in outcome.wide.tensors()) and outcome.case.op.stem.endswith(
        "copy"
    ):
        is_open |= True  # The cast of a NaN to an integer is undefined.
    twice = contested(outcome.wide, outcome.expected)
    return is_open if twice is None else is_open | twice
