"""Compare two sides' updates: where their gradients match, so must what they do to the weights."""

import math
from dataclasses import dataclass

from torchsan.diff.compare import courses, gaps
from torchsan.diff.compare.first_difference import Difference, difference_at
from torchsan.recordings import Mark, MarkKind, Part, StepPrints, Update
from torchsan.recordings.reading import Process

GRADIENTS, COARSE_GRADIENTS = 0.02, 0.25
"""How far apart the first gradients may lie. A part that lies further apart than the second is all rounding."""
LATER_GRADIENTS = 1e-4
"""An optimizer's later updates are judged only while its state must still be the same."""
DRIFTED_GRADIENTS = 0.15
"""Up to this gap, a later update of quite another size still casts doubt."""
CHANGES, COARSE_CHANGES = 1e-3, 0.03
FEW = 16
"""With fewer elements, a single sign that rounding flips looks like another optimizer."""


@dataclass
class History:
    """The extremes so far, for one part of one optimizer's weights."""

    gap: float = 0.0
    """The largest gap between the sides' gradients."""
    change: float = 0.0
    """The largest change of the weights."""


class Updates:
    def __init__(self, a: Process, b: Process) -> None:
        self._a, self._b = a, b
        self.have_matched = False
        self.doubt: str | None = None
        self._have_moved = self._is_over = False
        self._histories: dict[tuple[int, ...], list[History]] = {}
        self._largest_gap = self._largest_gradient = 0.0

    def compare(self, one: StepPrints, other: StepPrints, *, has_same_weights: bool) -> Difference | None:
        """Compare the updates of one step. The steps must come in order."""
        if self._is_over or not (one.update or other.update):
            return None
        is_coarse, is_first = one.is_coarse or other.is_coarse, not self._have_moved
        if not (one.update and other.update):
            self._is_over = True
            if one.is_skipped or other.is_skipped:
                self.doubt = f"a GradScaler skipped step {one.step} on one side only, so their first updates differ"
            return None
        if one.update.searches or other.update.searches:
            self.doubt = "the optimizer searches within each step, where rounding may take it elsewhere"
        found = self._in_gradients(one.update, other.update, is_coarse, is_first=is_first or has_same_weights)
        kind = MarkKind.GRADIENTS if found else MarkKind.WEIGHTS
        if not (found or self._is_over):
            found = self._in_changes(one.update, other.update, is_coarse)
            found = found or _in_reshaping(one.update, other.update)
        self._have_moved |= any(part.change.norm for part in (*one.update.parts, *other.update.parts))
        if not found:
            return None
        self._is_over = True
        ours, theirs, what, is_certain = found
        if not (is_first or has_same_weights) and courses.may_branch(self._a, self._b, one.step, is_coarse=is_coarse):
            is_certain = False  # A scheduler may have reacted to a loss.
        return difference_at(
            self._a, self._b, one, other, ours._replace(kind=kind), theirs, what, is_certain=is_certain
        )

    def _in_gradients(
        self, one: Update, other: Update, is_coarse: bool, *, is_first: bool
    ) -> tuple[Mark, Mark, str, bool] | None:
        ours, theirs = ([part.gradient for part in update.parts] for update in (one, other))
        if _sizes(one) != _sizes(other):
            self._is_over = True
            what = f"in size, with {sum(_sizes(one)):,} values against {sum(_sizes(other)):,}"
            return (ours[0], theirs[0], what, not is_coarse) if is_first else None
        norms = [math.hypot(*(mark.norm for mark in marks)) for marks in (ours, theirs)]
        whole = gaps.ratio(math.hypot(*map(gaps.distance, ours, theirs)), max(norms))
        self._largest_gradient = max(self._largest_gradient, *norms)
        before, self._largest_gap = self._largest_gap, max(self._largest_gap, whole)
        if not is_first:  # Drift is gradual, except in gradients that have all but vanished.
            is_large = max(norms) > min(10 * before + 1e-3, 0.3) * self._largest_gradient
            is_sudden = is_large and before < DRIFTED_GRADIENTS and whole > 0.4 + before
            return (ours[0], theirs[0], gaps.in_words(whole), False) if is_sudden else None
        for mine, twin in zip(ours, theirs, strict=True) if not is_coarse else ():
            is_real = max(mine.norm, twin.norm) > max(1e-3 * max(norms), gaps.SMALLEST_NORM)
            if is_real and mine.size >= FEW and gaps.is_multiple(mine, twin):
                return mine, twin, gaps.in_words(gaps.share(mine, twin)), True
        if whole > (COARSE_GRADIENTS if is_coarse else GRADIENTS) or min(norms) < 0.9 * max(norms):
            is_certain = not is_coarse and whole > COARSE_GRADIENTS and max(norms) > gaps.SMALLEST_NORM
            return ours[0], theirs[0], gaps.in_words(whole), is_certain
        return None

    def _in_changes(self, one: Update, other: Update, is_coarse: bool) -> tuple[Mark, Mark, str, bool] | None:
        histories = self._histories.setdefault(_sizes(one), [History() for _ in one.parts])
        is_first = not any(history.change for history in histories)
        matched, misfits = 0.0, []
        for ours, theirs, history in zip(one.parts, other.parts, histories, strict=True):
            size = max(ours.change.norm, theirs.change.norm)
            history.gap = max(history.gap, gaps.share(ours.gradient, theirs.gradient))
            history.change = max(history.change, size)
            if history.gap > (COARSE_GRADIENTS if is_first else DRIFTED_GRADIENTS):
                continue
            has_drifted = not is_first and history.gap > LATER_GRADIENTS
            noise = ours.noise + theirs.noise + (0 if is_first else 4 * history.gap * history.change)
            is_resized, is_turned = _misfit(ours, theirs, history.gap, noise, is_coarse)
            if has_drifted and not (is_resized and ours.change.size >= FEW):
                continue
            if not (is_resized or is_turned):
                matched += ours.gradient.norm**2 * (size > noise)
                continue
            is_multiple = gaps.is_multiple(ours.change, theirs.change)
            is_few = is_coarse and ours.change.size < min(FEW, max(_sizes(one)))
            if has_drifted or is_few or one.searches or other.searches:
                is_certain = False
            elif one.mixes or other.mixes:
                is_certain = is_multiple
            else:
                is_certain = not is_coarse or is_resized or is_multiple
            what = gaps.in_words(gaps.share(ours.change, theirs.change))
            misfits.append((ours.change, theirs.change, what, is_certain))
        if not misfits and matched > sum(part.gradient.norm**2 for part in one.parts) / 2:
            self.have_matched = True
        elif self.doubt is None:
            self.doubt = "no update was larger than the rounding of the weights"
        return max(misfits, key=lambda misfit: misfit[3], default=None)


def _in_reshaping(one: Update, other: Update) -> tuple[Mark, Mark, str, bool] | None:
    gap = abs(one.reshaping - other.reshaping)
    if gap <= CHANGES + max(abs(one.reshaping), abs(other.reshaping)) / 2:
        return None
    return one.parts[0].change, other.parts[0].change, gaps.in_words(gap), False


def _misfit(ours: Part, theirs: Part, gap: float, noise: float, is_coarse: bool) -> tuple[bool, bool]:
    """Whether the changes differ in size, and in direction, by more than the gap between the gradients explains."""
    size, least = max(ours.change.norm, theirs.change.norm), COARSE_CHANGES if is_coarse else CHANGES
    norms = ours.gradient.norm, theirs.gradient.norm
    stretch = 1.5 * gap + 2 * gaps.ratio(max(norms) - min(norms), max(norms))
    # A share `gap` of the elements may have had their sign flipped.
    turn = min(4 * math.sqrt(gap), 1.0)
    return (
        abs(ours.change.norm - theirs.change.norm) > (least + stretch) * size + noise,
        gaps.distance(ours.change, theirs.change) > (least + max(turn, stretch)) * size + noise,
    )


def _sizes(update: Update) -> tuple[int, ...]:
    return tuple(part.gradient.size for part in update.parts)
