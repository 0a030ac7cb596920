"""Compare two sides' outputs: what their models return, and the results that they take out."""

import os
from collections import Counter

from torchsan.diff.compare import gaps
from torchsan.diff.compare.first_difference import COARSE_LOSS, TOLERANCES, Difference, difference_at
from torchsan.recordings import Mark, MarkKind, Phase, StepPrints
from torchsan.recordings.reading import Process
from torchsan.recordings.records import COPIES, MOST_OUTPUTS_OF_A_LINE

SUDDEN = 1000
"""A model that feeds on its own output drifts by less than this factor from one call to the next."""
Visit = tuple[MarkKind, str, int, int]


def compare_outputs(
    a: Process, b: Process, one: StepPrints, other: StepPrints, *, has_same_weights: bool
) -> tuple[Difference | None, bool]:
    """Return where the outputs first differ, and whether all outputs have a match."""
    ours, theirs = _by_visit(a, one), _by_visit(b, other)
    is_coarse = one.is_coarse or other.is_coarse
    tolerance = COARSE_LOSS if is_coarse else TOLERANCES[MarkKind.LOSS]
    worst_share = worst_distance = 0.0
    is_cut, has_flipped, have_matched = False, False, True
    for visit in filter(theirs.__contains__, ours):
        mine, twin = ours[visit], theirs[visit]
        if mine.kind is MarkKind.OUTPUT:
            is_small = max(mine.norm, twin.norm) < gaps.SMALLEST_NORM
            what, is_multiple = gaps.difference(mine, twin, tolerance, 0.0), gaps.is_multiple(mine, twin)
            if is_coarse or is_small:
                is_certain = is_multiple and mine.size == twin.size > 1
            else:
                is_certain = mine.size != twin.size or gaps.share(mine, twin) > SUDDEN * worst_share
            is_certain, is_relevant = (
                is_certain and has_same_weights and not is_cut,
                has_same_weights or (is_multiple and have_matched),
            )
            if not (what and is_relevant):
                worst_share = max(worst_share, gaps.share(mine, twin))
                worst_distance = max(worst_distance, gaps.distance(mine, twin))
        else:
            # Every op is right, so one recipe gives other results only by making much of rounding, as `argmax` may.
            is_other = mine.recipe != twin.recipe
            what = gaps.difference(mine, twin, tolerance, 0.0 if is_other else gaps.SMALLEST_NORM)
            is_multiple = mine.size == twin.size and gaps.is_multiple(mine, twin)
            is_rescaled = is_other and is_multiple and mine.size > 1
            if mine.size == twin.size and gaps.distance(mine, twin) <= 3 * worst_distance and not is_rescaled:
                what = None
            is_proof = has_same_weights or (is_multiple and worst_distance > 0 and have_matched)
            is_certain = is_other and is_proof and not (is_cut and (worst_distance or mine.size != twin.size))
            is_relevant = has_same_weights or (is_other and is_multiple)
        if what and is_relevant:
            return difference_at(a, b, one, other, mine, twin, what, is_certain=is_certain and not has_flipped), False
        have_matched &= not what
        has_flipped |= mine.kind is MarkKind.RESULT and _may_be_other_choice(mine, twin)
        is_cut |= visit[-1] == MOST_OUTPUTS_OF_A_LINE
    if not one.step and (difference := _in_last_values(a, b, one, other, tolerance)):
        return difference, False
    # A line that is visited more often on one side is for the count of calls to explain.
    return None, have_matched and bool(ours) and {visit[:-1] for visit in ours} == {visit[:-1] for visit in theirs}


def _may_be_other_choice(one: Mark, other: Mark) -> bool:
    """Whether the marks are of whole numbers that differ. One other token or index changes all that follows."""
    squares = (mark.norm * mark.norm for mark in (one, other))
    return one.digest != other.digest and all(min(square % 1, -square % 1) < 1e-4 < square for square in squares)


def _by_visit(process: Process, prints: StepPrints) -> dict[Visit, Mark]:
    found: dict[Visit, Mark] = {}
    counts = Counter[tuple[MarkKind, str, int]]()
    for mark in prints.marks:
        if mark.kind in (MarkKind.OUTPUT, MarkKind.RESULT):
            place = process.place(mark.place)
            line = mark.kind, os.path.basename(place.file), place.line
            counts[line] += 1
            found[(*line, counts[line])] = mark
    return found


def _in_last_values(a: Process, b: Process, one: StepPrints, other: StepPrints, tolerance: float) -> Difference | None:
    """Compare the last values computed, which may leave torch unseen, as through an extension."""
    ends = [
        next(
            (call for call in reversed(prints.calls) if call.norm and process.place(call.place).op not in COPIES), None
        )
        for process, prints in ((a, one), (b, other))
    ]
    if not (ends[0] and ends[1] and (place := a.place(ends[0].place)).phase is Phase.FORWARD):
        return None
    norms = [end.norm or 0.0 for end in ends if end]
    share = gaps.ratio(max(norms) - min(norms), max(*norms, gaps.SMALLEST_NORM))
    if share <= max(tolerance, 0.1) or a.summary.is_compiled or b.summary.is_compiled:
        return None
    return Difference(one.step, MarkKind.RESULT, gaps.in_words(share), place, place, len(one.calls), False, a, b)
