"""Read two processes' fingerprints side by side, for where they part and for evidence that they do not."""

from dataclasses import dataclass, field

from torchsan.diff.compare import courses, first_difference
from torchsan.diff.compare.first_difference import DATA, GIVEN, DifferentResult, Parting
from torchsan.diff.compare.outputs import compare_outputs
from torchsan.diff.compare.updates import Updates
from torchsan.recordings import MarkKind, StepPrints
from torchsan.recordings.reading import Process

WHILE_LEVEL = (*GIVEN, MarkKind.LOSS, MarkKind.GRADIENTS, MarkKind.WEIGHTS)


@dataclass
class Scan:
    a: Process
    b: Process
    partings: list[Parting] = field(default_factory=list)
    result: DifferentResult | None = None
    doubts: list[str] = field(default_factory=list)
    """What stands in the way of saying that they agree, besides the partings."""
    has_same_update: bool = False
    has_same_outputs: bool = False
    has_own_draws: bool = False
    is_level: bool = True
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
            if one.step == 0 and (parting := first_difference.in_marks(a, b, one, other, GIVEN, is_certain=True)):
                found.partings.append(parting)
        elif not any(parting.is_certain or parting.kind in DATA for parting in found.partings):
            _compare_step(found, updates, one, other)
        if found.is_level and not _stay_level(a, one, other):
            found.is_level = False
            is_open = is_repeat and not (found.has_own_draws or any(parting.is_certain for parting in found.partings))
            if is_open and (parting := first_difference.slight_parting(a, b, one, other)):
                found.partings.append(parting)
    found.has_same_update = updates.have_matched
    found.partings += courses.non_finite_partings(a, b)
    if have_ended_well:
        may_drift = not found.is_level or courses.is_capped(a, b)
        found.partings += courses.length_partings(a, b, found.last_step, may_drift=may_drift, is_coarse=found.is_coarse)
    found.doubts += courses.doubts(a, b, found.last_step)
    if updates.doubt and not updates.have_matched:
        found.doubts.append(updates.doubt)
    return found


def _compare_step(found: Scan, updates: Updates, one: StepPrints, other: StepPrints) -> None:
    a, b, is_level = found.a, found.b, found.is_level
    parting = first_difference.in_marks(a, b, one, other, WHILE_LEVEL if is_level else DATA, is_certain=is_level)
    parting = parting or updates.compare(one, other, is_level=is_level)
    if not parting and one.step == a.summary.steps == b.summary.steps:  # All of inference, or what follows training.
        parting, found.has_same_outputs = compare_outputs(a, b, one, other, is_level=is_level)
    if parting and (parting.is_certain or parting.kind in DATA or not found.partings):
        found.partings.append(parting)


def _stay_level(a: Process, one: StepPrints, other: StepPrints) -> bool:
    has_no_update = one.step >= a.summary.steps and not first_difference.marks_of(other, MarkKind.WEIGHTS)
    return (
        has_no_update
        or (one.is_skipped and other.is_skipped)
        or first_difference.are_identical(one, other, MarkKind.WEIGHTS)
    )
