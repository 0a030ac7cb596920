"""Read two processes' fingerprints side by side, and find where they part for a reason other than rounding.

Honest runs drift apart, so a difference proves something only while both sides still have the same weights.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torchsan.recordings import Call, Mark, MarkKind, Phase, Place, Process, StepPrints

DATA = (MarkKind.BATCH, MarkKind.INPUT)
GIVEN = (MarkKind.FIRST_WEIGHTS, *DATA)
# Rounding flips a few ReLUs and maxima, which moves gradients far more than it moves the loss.
TOLERANCES = {MarkKind.LOSS: 2e-3, MarkKind.GRADIENTS: 0.25}
TOLERANCE, COARSE_TOLERANCE = 1e-3, 5e-2
SLACK = 1e-5
"""How far two honest float64 results of one op may lie apart, relative to their norm."""
SMALLEST_NORM = 1e-3
COPIES = ("_to_copy", "copy_", "clone")


class Parting(NamedTuple):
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

    @property
    def order(self) -> tuple[int, int]:
        return self.step, list(MarkKind).index(self.kind)


class DifferentResult(NamedTuple):
    step: int
    position: int
    place: Place
    what: str
    process: Process


@dataclass
class Scan:
    parting: Parting | None = None
    result: DifferentResult | None = None
    has_own_draws: bool = False


def scan(a: Process, b: Process, *, is_same_build: bool, is_repeat: bool) -> Scan:
    found, is_level = Scan(), True
    for one, other in zip(a.steps(), b.steps(), strict=False):
        if one.step != other.step:
            break
        found.has_own_draws |= one.has_own_draws or other.has_own_draws
        for result in _different_results(a, b, one, other) if found.result is None else ():
            if is_same_build or result.place.op not in a.summary.random_ops:
                found.result = result
                break
            found.has_own_draws = True  # Builds of torch differ in how they draw.
        if found.parting is None and (one.step == 0 or not found.has_own_draws):
            kinds = GIVEN if found.has_own_draws else tuple(MarkKind) if is_level else DATA
            found.parting = _parting(a, b, one, other, kinds, is_certain=is_level)
        if is_level and not _are_identical(one, other, MarkKind.WEIGHTS):
            is_level = False
            if is_repeat and _marks(one, MarkKind.WEIGHTS) and not (found.parting or found.has_own_draws):
                found.parting = _slight_parting(a, b, one, other)
    return found


def _different_results(a: Process, b: Process, one: StepPrints, other: StepPrints) -> Iterator[DifferentResult]:
    theirs = {(b.place(call.place).op, call.inputs): call for call in other.calls}
    for position, call in enumerate(one.calls):
        twin = theirs.get(((place := a.place(call.place)).op, call.inputs))
        if twin and call.inputs is not None and _lie_apart(call, twin):
            what = "the results are whole numbers, and are not the same"
            if call.norm or twin.norm:
                what = " against ".join(f"a sum of {c.total or 0:.7g} and a norm of {c.norm:.7g}" for c in (call, twin))
            yield DifferentResult(one.step, position, place, what, a)


def _lie_apart(one: Call, other: Call, factor: float = 1.0) -> bool:
    if one.norm is None or other.norm is None:
        return False
    totals = 0.0 if one.total is None or other.total is None else abs(one.total - other.total)
    return max(totals, abs(one.norm - other.norm)) > factor * (SLACK * max(one.norm, other.norm) + 1e-9)


def _marks(prints: StepPrints, kind: MarkKind) -> list[Mark]:
    return [mark for mark in prints.marks if mark.kind is kind]


def _are_identical(one: StepPrints, other: StepPrints, kind: MarkKind) -> bool:
    ours, theirs = ([mark.digest for mark in _marks(prints, kind)] for prints in (one, other))
    return bool(ours) and ours == theirs


def _parting(
    a: Process, b: Process, one: StepPrints, other: StepPrints, kinds: tuple[MarkKind, ...], *, is_certain: bool
) -> Parting | None:
    is_coarse = one.is_coarse or other.is_coarse
    for kind in kinds:
        if kind not in GIVEN and is_coarse:
            break
        # Adam turns a gradient that is all rounding into a full step.
        if kind is MarkKind.WEIGHTS and not _are_identical(one, other, MarkKind.GRADIENTS):
            break
        tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCES.get(kind, TOLERANCE)
        if kind is MarkKind.GRADIENTS and _forward_norms(a, one) == _forward_norms(b, other) != []:
            tolerance = TOLERANCES[MarkKind.LOSS]  # Nothing can have flipped.
        for ours, theirs in zip(_marks(one, kind), _marks(other, kind), strict=False):
            if what := _difference(ours, theirs, tolerance):
                noticed = a.place(ours.place)
                runs = _runs(a, one.calls[: ours.position], kind), _runs(b, other.calls[: theirs.position], kind)
                origin = _first_difference(*runs) or noticed
                return Parting(one.step, kind, what, noticed, origin, ours.position, is_certain, a, b)
    return None


def _forward_norms(process: Process, prints: StepPrints) -> list[float | None]:
    """Empty where compiled kernels ran unseen."""
    calls = [] if process.summary.is_compiled else prints.calls
    return [call.norm for call in calls if process.place(call.place).phase is Phase.FORWARD]


def _difference(one: Mark, other: Mark, tolerance: float) -> str | None:
    if one.digest == other.digest or not (one.size and other.size):
        return None
    if one.size != other.size:
        return f"in size, with {one.size:,} values against {other.size:,}"
    gaps = [ours - theirs for ours, theirs in zip(one.shadows, other.shadows, strict=False)]
    gap = max(math.hypot(*gaps) / math.sqrt(len(gaps) or 1), abs(one.norm - other.norm))
    share = gap / max(one.norm, other.norm, SMALLEST_NORM)
    return None if share <= tolerance else "altogether" if share > 0.5 else f"by about {share:.1%}"


Runs = dict[tuple[str, int, Phase, int], tuple[Place, Call]]


def _runs(process: Process, calls: list[Call], kind: MarkKind) -> Runs:
    """The last call of each visit to a line. Settings change which ops a line calls, but not what it arrives at."""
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


def _first_difference(ours: Runs, theirs: Runs) -> Place | None:
    for keys in itertools.zip_longest(ours, theirs):
        for key in filter(None, keys):
            if key not in ours or key not in theirs:
                return (ours.get(key) or theirs[key])[0]
        if keys[0] and _lie_apart(ours[keys[0]][1], theirs[keys[0]][1], factor=10):
            return ours[keys[0]][0]
    return None


def _slight_parting(a: Process, b: Process, one: StepPrints, other: StepPrints) -> Parting | None:
    """Two runs under one setting get different weights. That is harmless if it began as rounding, as with atomics."""
    for position, (ours, theirs) in enumerate(zip(one.calls, other.calls, strict=False)):
        if (ours.inputs, ours.norm) != (theirs.inputs, theirs.norm):
            if not _lie_apart(ours, theirs) and a.place(ours.place) == b.place(theirs.place):
                break
            place = a.place(ours.place)
            return Parting(one.step, MarkKind.WEIGHTS, "slightly", place, place, position, True, a, b)
    return None
