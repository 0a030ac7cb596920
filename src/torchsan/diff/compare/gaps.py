"""How far apart the values behind two marks lie."""

import math

from torchsan.recordings import Mark

SMALLEST_NORM = 1e-3
"""Values below this may be what is left of terms that cancel."""


def distance(one: Mark, other: Mark) -> float:
    if one.digest == other.digest:
        return 0.0
    gaps = [ours - theirs for ours, theirs in zip(one.shadows, other.shadows, strict=False)]
    return max(math.hypot(*gaps) / math.sqrt(len(gaps) or 1), abs(one.norm - other.norm))


def share(one: Mark, other: Mark, floor: float = 0.0) -> float:
    """The distance, relative to the larger of the two."""
    return ratio(distance(one, other), max(one.norm, other.norm, floor))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def is_multiple(one: Mark, other: Mark) -> bool:
    """Whether one mark is the other times a factor far from 1, or a negative one. Rounding does not do that."""
    product = sum(ours * theirs for ours, theirs in zip(one.shadows, other.shadows, strict=False))
    cosine = ratio(product, math.hypot(*one.shadows) * math.hypot(*other.shadows))
    return cosine < -0.9 or (cosine > 0.9 and max(one.norm, other.norm) > 1.4 * min(one.norm, other.norm))


def difference(one: Mark, other: Mark, tolerance: float, floor: float = SMALLEST_NORM) -> str | None:
    """Say how two marks differ, to follow "they differ". None if they agree."""
    if not (one.size and other.size):
        return None
    if one.size != other.size:
        return f"in size, with {one.size:,} values against {other.size:,}"
    return None if (found := share(one, other, floor)) <= tolerance else in_words(found)


def in_words(share: float) -> str:
    return "altogether" if share > 0.5 else f"by about {share:.1%}"
