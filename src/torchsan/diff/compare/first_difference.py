"""Find where the fingerprints of one step first differ for a reason other than rounding.

Honest runs drift apart, so a difference proves something only while both sides still have the same weights.
"""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torchsan.diff.compare import gaps
from torchsan.recordings import CallPrint, Mark, MarkKind, Phase, Place, StepPrints
from torchsan.recordings.reading import Process
from torchsan.recordings.records import COPIES

DATA = (MarkKind.BATCH, MarkKind.INPUT)
GIVEN = (MarkKind.FIRST_WEIGHTS, *DATA)
# Rounding flips a few ReLUs and maxima, which moves gradients far more than it moves the loss.
TOLERANCES = {MarkKind.LOSS: 2e-3, MarkKind.GRADIENTS: 0.25}
TOLERANCE, COARSE_TOLERANCE, COARSE_LOSS = 1e-3, 5e-2, 0.1
SLACK = 1e-5
"""How far two honest float64 results of one op may lie apart, relative to their norm."""


class Difference(NamedTuple):
    step: int
    kind: MarkKind
    what: str
    """How the marks differ, to end a sentence."""
    noticed: Place
    origin: Place
    """The first line whose values differ."""
    position: int
    is_certain: bool
    """Whether drift is ruled out."""
    process: Process
    other: Process
    non_finite: str = ""
    """What is non-finite in `process` and not in `other`, if that is the difference."""
    counts: str = ""
    """The two counts of steps or calls, in words, if that is the difference."""

    @property
    def order(self) -> tuple[int, bool, int]:
        """The sort key. A non-finite value comes before the marks of its step, which it upsets."""
        is_symptom = not (self.non_finite or self.kind in GIVEN)
        return self.step, is_symptom, list(MarkKind).index(self.kind)


class DifferentResult(NamedTuple):
    step: int
    position: int
    place: Place
    what: str
    process: Process


def different_results(a: Process, b: Process, one: StepPrints, other: StepPrints) -> Iterator[DifferentResult]:
    theirs = {(b.place(call.place).op, call.inputs): call for call in other.calls}
    for position, call in enumerate(one.calls):
        twin = theirs.get(((place := a.place(call.place)).op, call.inputs))
        if twin and call.inputs is not None and _lie_apart(call, twin):
            what = "the results are not the same"
            if call.norm or twin.norm:
                what = " against ".join(f"a sum of {c.total or 0:.7g} and a norm of {c.norm:.7g}" for c in (call, twin))
            yield DifferentResult(one.step, position, place, what, a)


def _lie_apart(one: CallPrint, other: CallPrint, factor: float = 1.0) -> bool:
    if one.norm is None or other.norm is None:  # Tiny results have only a digest.
        return one.norm is other.norm and None not in (one.total, other.total) and one.total != other.total
    totals = 0.0 if one.total is None or other.total is None else abs(one.total - other.total)
    return max(totals, abs(one.norm - other.norm)) > factor * (SLACK * max(one.norm, other.norm) + 1e-9)


def marks_of(prints: StepPrints, kind: MarkKind) -> list[Mark]:
    return [mark for mark in prints.marks if mark.kind is kind]


def are_identical(one: StepPrints, other: StepPrints, kind: MarkKind) -> bool:
    ours, theirs = ([mark.digest for mark in marks_of(prints, kind)] for prints in (one, other))
    return bool(ours) and ours == theirs


def in_marks(
    a: Process, b: Process, one: StepPrints, other: StepPrints, kinds: tuple[MarkKind, ...], *, is_certain: bool
) -> Difference | None:
    is_coarse = one.is_coarse or other.is_coarse
    for kind in kinds:
        if kind is MarkKind.GRADIENTS and (is_coarse or one.is_skipped or other.is_skipped):
            break
        # Adam turns a gradient that is all rounding into a full step.
        if kind is MarkKind.WEIGHTS and not are_identical(one, other, MarkKind.GRADIENTS):
            break
        tolerance = TOLERANCES.get(kind, TOLERANCE)
        if is_coarse:
            tolerance = COARSE_LOSS if kind is MarkKind.LOSS else COARSE_TOLERANCE
        elif kind is MarkKind.GRADIENTS and _forward_values(a, one) == _forward_values(b, other) != []:
            tolerance = TOLERANCES[MarkKind.LOSS]  # Nothing can have flipped.
        for ours, theirs in zip(marks_of(one, kind), marks_of(other, kind), strict=False):
            # A loss near its minimum is mostly rounding in 16 bits, so that only another formula is proof.
            if is_coarse and kind is MarkKind.LOSS and not (ours.recipe and theirs.recipe not in (0, ours.recipe)):
                continue
            what = gaps.difference(ours, theirs, tolerance)
            if ours.size == theirs.size and not (ours.shadows and theirs.shadows):  # A tiny piece of data.
                is_comparable = not (is_coarse or ours.shadows or theirs.shadows)
                what = "in a tensor of a few values" if is_comparable and ours.digest != theirs.digest else None
            if what:
                return difference_at(a, b, one, other, ours, theirs, what, is_certain=is_certain)
    return None


def difference_at(
    a: Process, b: Process, one: StepPrints, other: StepPrints, ours: Mark, theirs: Mark, what: str, *, is_certain: bool
) -> Difference:
    """Make the difference for two marks that differ, with the first line whose values do."""
    kind, noticed = ours.kind, a.place(ours.place)
    runs = _runs(a, one.calls[: ours.position], kind), _runs(b, other.calls[: theirs.position], kind)
    origin = _first_difference(*runs, is_coarse=one.is_coarse or other.is_coarse) or noticed
    return Difference(one.step, kind, what, noticed, origin, ours.position, is_certain, a, b)


def _forward_values(process: Process, prints: StepPrints) -> list[float | None]:
    """The fingerprints of the forward ops. Empty where compiled kernels ran unseen."""
    calls = [] if process.summary.is_compiled else prints.calls
    return [call.norm or call.total for call in calls if process.place(call.place).phase is Phase.FORWARD]


Runs = dict[tuple[str, int, Phase, int], tuple[Place, CallPrint]]


def _runs(process: Process, calls: list[CallPrint], kind: MarkKind) -> Runs:
    """Return the last call of each visit to a line. Settings change which ops a line calls, but not its result."""
    placed = [(process.place(call.place), call) for call in calls]
    placed = [(place, call) for place, call in placed if place.op not in COPIES]
    if kind in GIVEN:
        placed = [(place, call) for place, call in placed if place.phase in (Phase.INIT, Phase.DATA)]
    runs, visits = {}, Counter[tuple[str, int, Phase]]()
    for line, run in itertools.groupby(
        placed, lambda pair: (os.path.basename(pair[0].file), pair[0].line, pair[0].phase)
    ):
        runs[(*line, visits[line])] = list(run)[-1]
        visits[line] += 1
    return runs


def _first_difference(ours: Runs, theirs: Runs, *, is_coarse: bool) -> Place | None:
    for keys in itertools.zip_longest(ours, theirs):
        for key in filter(None, keys):
            if key not in ours or key not in theirs:
                return (ours.get(key) or theirs[key])[0]
        if keys[0]:
            (place, call), (_, twin) = ours[keys[0]], theirs[keys[0]]
            if is_coarse:  # Sums cancel, and digests flip.
                call, twin = call._replace(total=None), twin._replace(total=None)
            if _lie_apart(call, twin, factor=COARSE_LOSS / SLACK if is_coarse else 10):
                return place
    return None


def slight_difference(a: Process, b: Process, one: StepPrints, other: StepPrints) -> Difference | None:
    """Find where two runs under one setting began to differ, unless that was by rounding, as with atomics."""
    if not marks_of(one, MarkKind.WEIGHTS):
        return None
    for position, (ours, theirs) in enumerate(zip(one.calls, other.calls, strict=False)):
        if (ours.inputs, ours.norm) != (theirs.inputs, theirs.norm):
            if not _lie_apart(ours, theirs) and a.place(ours.place) == b.place(theirs.place):
                break
            place = a.place(ours.place)
            return Difference(one.step, MarkKind.WEIGHTS, "slightly", place, place, position, True, a, b)
    return None
