"""Decide whether a result differs from the float64 one by more than rounding explains.

A glance passes nearly every result. Only the rest pay for a closer look, which evaluates the op several times more.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.diff import tolerance
from torchsan.diff.cases import Case, flattened, is_inexact, tensors_of, widened
from torchsan.diff.conditioning import contested, distance, responses
from torchsan.diff.ops import ADDS_TO_FIRST, AUXILIARY_RESULTS, NO_SINGLE_ANSWER


class Outcome(NamedTuple):
    """One result of a call."""

    case: Case
    wide: Case
    number: int
    result: Tensor
    got: Tensor
    """The result, widened."""
    expected: Tensor
    rounding: float


class Ruling(NamedTuple):
    share: float
    """The worst error, as a multiple of what rounding explains."""
    allowed: Tensor
    """For each element."""


class Fault(NamedTuple):
    outcome: Outcome
    ruling: Ruling


def fault_in(outcome: Outcome) -> Fault | None:
    if glance(outcome) <= 1:
        return None
    ruling = look_closely(outcome)
    return Fault(outcome, ruling) if ruling.share > 1 else None


def has_single_answer(case: Case) -> bool:
    values = case.values
    is_unordered = values.get("sorted") is False
    depends_on_dtype = "rms_norm" in case.op.packet and "eps" in case.op.names and values.get("eps") is None
    return not (case.op.is_(NO_SINGLE_ANSWER) or values.get("dropout_p") or is_unordered or depends_on_dtype)


def outcomes(
    case: Case, wide: Case, results: list[Tensor | None], references: list[Tensor | None]
) -> Iterator[Outcome]:
    """Those that can be judged. The rest are scratch space, or indices among which there may be ties."""
    is_all_integers = not any(is_inexact(tensor.dtype) for tensor in wide.tensors())
    only_first = case.op.is_(AUXILIARY_RESULTS) or (is_all_integers and not case.op.packet.startswith("_foreach"))
    for number, (result, expected) in enumerate(zip(results[:1] if only_first else results, references, strict=False)):
        if result is not None and expected is not None and result.shape == expected.shape and result.numel():
            rounding = tolerance.rounding_of(case, result)
            yield Outcome(case, wide, number, result, widened(result), widened(expected), rounding)


def tried(case: Case, number: int) -> Outcome | None:
    """One result of the call, run afresh. The reference comes first: the CPU's kernels check their arguments."""
    wide = case.widened()
    references, case = wide.reference(), case.with_fresh_targets()
    found = outcomes(case, wide, case.results(case.op.run(case.values)), references)
    return next((outcome for outcome in found if outcome.number == number), None)


def glance(outcome: Outcome) -> float:
    """The error as a multiple of what dtypes and shapes explain. Above 1, or NaN, it needs a closer look."""
    got, expected = outcome.got, outcome.expected
    if torch.equal(got, expected):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    floor, gap = tolerance.negligible(outcome.result.dtype), got - expected
    if tolerance.is_elementwise(outcome.case):
        error = _extent(gap.div_(_own_scale(outcome).add_(floor)))
        return error / tolerance.few_roundings(outcome.rounding, elementwise=True)
    return _extent(gap) / (_extent(expected) + floor) / _relative_tolerance(outcome)


def _relative_tolerance(outcome: Outcome) -> float:
    short = tolerance.few_roundings(outcome.rounding, elementwise=tolerance.is_elementwise(outcome.case))
    return short + tolerance.summation_error(outcome.case, outcome.result, outcome.rounding)


def look_closely(outcome: Outcome) -> Ruling:
    case, wide, number, result, got, expected, rounding = outcome
    error = distance(got, expected)
    is_free = _left_open(outcome)
    is_elementwise = tolerance.is_elementwise(case)
    short = tolerance.few_roundings(rounding, elementwise=is_elementwise)
    relative = _relative_tolerance(outcome)
    least = short * tolerance.hidden_scale(wide, result) + tolerance.negligible(result.dtype)
    own = _own_scale(outcome).nan_to_num_(0.0, 0.0) if is_inexact(expected.dtype) else None

    def rule(slope: Tensor, reach: Tensor) -> Ruling:
        if own is None:
            allowed = 0.5 + reach
        else:
            scale = torch.maximum(own, slope)
            allowed = (scale if is_elementwise else scale.max()) * relative + least + 2 * reach
        allowed = allowed.masked_fill_(is_free, torch.inf)
        return Ruling(float((error / allowed).nan_to_num_(0.0, torch.inf).max()), allowed)

    ruling = rule(*[torch.zeros_like(error)] * 2)
    trials = responses(wide, number, expected, rounding)
    while ruling.share > 1 and (response := next(trials, None)):
        ruling = rule(*response)
    return ruling


def _extent(tensor: Tensor) -> float:
    low, high = torch.aminmax(flattened(tensor))
    return max(high.item(), -low.item())


def _own_scale(outcome: Outcome) -> Tensor:
    scale, op = outcome.expected.abs(), outcome.case.op
    if op.is_(ADDS_TO_FIRST) and (firsts := tensors_of(outcome.wide.values["self"])):
        scale += firsts[outcome.number].abs()
    return scale


def _left_open(outcome: Outcome) -> Tensor:
    """The elements for which float64 does not settle what is right."""
    is_open = ~outcome.expected.isfinite()
    if is_inexact(dtype := outcome.result.dtype):
        limit = torch.finfo(dtype).max
        inputs = [tensor for tensor in outcome.wide.tensors() if is_inexact(tensor.dtype)]
        if any(tolerance.largest(tensor) > math.sqrt(limit) / 100 or tensor.isnan().any() for tensor in inputs):
            is_open |= ~outcome.got.isfinite()  # A square or a sum on the way may overflow.
        is_open |= outcome.expected.abs() > limit / 2
    elif not all(tensor.isfinite().all() for tensor in outcome.wide.tensors()) and outcome.case.op.stem.endswith(
        "copy"
    ):
        is_open |= True  # The cast of a NaN to an integer is undefined.
    twice = contested(outcome.wide)
    return is_open if twice is None else is_open | twice
