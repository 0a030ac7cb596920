"""Read two processes' fingerprints side by side, for their differences and for evidence that they agree."""

from dataclasses import dataclass, field

from torchsan.diff.compare import courses, first_difference
from torchsan.diff.compare.first_difference import DATA, GIVEN, Difference, DifferentResult
from torchsan.diff.compare.outputs import compare_outputs
from torchsan.diff.compare.updates import Updates
from torchsan.recordings import MarkKind, StepPrints
from torchsan.recordings.reading import Process

WHILE_WEIGHTS_EQUAL = (*GIVEN, MarkKind.LOSS, MarkKind.GRADIENTS, MarkKind.WEIGHTS)


@dataclass
class Scan:
    a: Process
    b: Process
    differences: list[Difference] = field(default_factory=list)
    result: DifferentResult | None = None
    doubts: list[str] = field(default_factory=list)
    """What stands in the way of saying that they agree, besides the differences."""
    has_same_update: bool = False
    has_same_outputs: bool = False
    has_own_draws: bool = False
    has_same_weights: bool = True
    """Whether the weights have stayed identical."""
    is_coarse: bool = False
    last_step: int = 0


def scan(a: Process, b: Process, *, is_same_build: bool, is_repeat: bool, have_ended_well: bool) -> Scan:
    found, updates = Scan(a, b), Updates(a, b)
    hides_scaling = courses.hides_scaling(a) or courses.hides_scaling(b)
    for one, other in zip(a.steps(), b.steps(), strict=False):
        if one.step != other.step:
            break
        found.last_step = one.step
        found.is_coarse |= one.is_coarse or other.is_coarse
        found.has_own_draws |= one.has_own_draws or other.has_own_draws
        for result in first_difference.different_results(a, b, one, other) if found.result is None else ():
            if is_same_build or result.place.op not in a.summary.random_ops:
                found.result = result
                break
            found.has_own_draws = True  # Builds of torch differ in how they draw.
        if found.has_own_draws or hides_scaling:
            if one.step == 0 and (difference := first_difference.in_marks(a, b, one, other, GIVEN, is_certain=True)):
                found.differences.append(difference)
        elif not any(difference.is_certain or difference.kind in DATA for difference in found.differences):
            _compare_step(found, updates, one, other)
        if found.has_same_weights and not _weights_stay_equal(a, one, other):
            found.has_same_weights = False
            is_open = is_repeat and not (
                found.has_own_draws or any(difference.is_certain for difference in found.differences)
            )
            if is_open and (difference := first_difference.slight_difference(a, b, one, other)):
                found.differences.append(difference)
    found.has_same_update = updates.have_matched
    found.differences += courses.non_finite_differences(a, b)
    if have_ended_well:
        may_drift = not found.has_same_weights or courses.is_capped(a, b)
        found.differences += courses.length_differences(
            a, b, found.last_step, may_drift=may_drift, is_coarse=found.is_coarse
        )
    found.doubts += courses.doubts(a, b, found.last_step)
    if updates.doubt and not updates.have_matched:
        found.doubts.append(updates.doubt)
    return found


def _compare_step(found: Scan, updates: Updates, one: StepPrints, other: StepPrints) -> None:
    a, b, has_same_weights = found.a, found.b, found.has_same_weights
    difference = first_difference.in_marks(
        a, b, one, other, WHILE_WEIGHTS_EQUAL if has_same_weights else DATA, is_certain=has_same_weights
    )
    difference = difference or updates.compare(one, other, has_same_weights=has_same_weights)
    if not difference and one.step == a.summary.steps == b.summary.steps:  # All of inference, or what follows training.
        difference, found.has_same_outputs = compare_outputs(a, b, one, other, has_same_weights=has_same_weights)
    if difference and (difference.is_certain or difference.kind in DATA or not found.differences):
        found.differences.append(difference)


def _weights_stay_equal(a: Process, one: StepPrints, other: StepPrints) -> bool:
    has_no_update = one.step >= a.summary.steps and not first_difference.marks_of(other, MarkKind.WEIGHTS)
    return (
        has_no_update
        or (one.is_skipped and other.is_skipped)
        or first_difference.are_identical(one, other, MarkKind.WEIGHTS)
    )
