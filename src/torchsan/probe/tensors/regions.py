"""Which bytes of a storage a view covers."""

import bisect
import math
from enum import IntEnum
from operator import itemgetter
from typing import NamedTuple, Self

from torch import Tensor

MOST_RUNS = 256
"""A view in more pieces than this is known only by its first and last byte."""
Span = tuple[int, int]


class Share(IntEnum):
    NONE = 0
    SOME = 1
    ALL = 2


class Region(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.itemsize)

    @property
    def bounds(self) -> Span:
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset * self.itemsize, (last + 1) * self.itemsize

    def spans(self) -> list[Span]:
        """List its runs of bytes, or none if they are too many."""
        length, (starts,) = runs_of(self)
        return [(start, start + length * self.itemsize) for start in starts]

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def share_of(self, other: "Region") -> Share:
        """Say how much of the other region lies in this one."""
        return Share.ALL if self == other else ByteSet(*self.spans()).share_of(other)


def runs_of(*regions: Region) -> tuple[int, list[list[int]]]:
    """Cut regions of one shape into runs that are dense in all. Return a run's elements, and each run's first byte."""
    length, outer = 1, []
    for size, *strides in sorted(zip(regions[0].shape, *(r.strides for r in regions), strict=True), key=itemgetter(1)):
        if all(stride == length for stride in strides):
            length *= size
        elif size > 1 and any(strides):
            outer.append((size, strides))
    starts = [[region.offset] if math.prod(size for size, _ in outer) <= MOST_RUNS else [] for region in regions]
    for size, strides in outer:
        starts = [
            [s + at * step for s in each for at in range(size)] for each, step in zip(starts, strides, strict=True)
        ]
    return length, [[start * region.itemsize for start in each] for each, region in zip(starts, regions, strict=True)]


class ByteSet:
    def __init__(self, *spans: Span) -> None:
        self.edges: list[int] = []
        """The starts and ends of its spans, in turn."""
        for span in spans:
            self.put(span, is_member=True)

    def put(self, span: Span, *, is_member: bool) -> None:
        low, high = bisect.bisect_left(self.edges, span[0]), bisect.bisect_right(self.edges, span[1])
        self.edges[low:high] = [span[0]] * (low % 2 != is_member) + [span[1]] * (high % 2 != is_member)

    def within(self, span: Span) -> list[Span]:
        low, high = bisect.bisect_right(self.edges, span[0]), bisect.bisect_left(self.edges, span[1])
        edges = [span[0]] * (low % 2) + self.edges[low:high] + [span[1]] * (high % 2)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def share_of(self, region: Region) -> Share:
        """Say how much of the region is certainly in this set."""
        if self.within(bounds := region.bounds) == [bounds]:
            return Share.ALL
        spans = region.spans()
        found = [part for span in spans for part in self.within(span)]
        return Share.NONE if not found else Share.ALL if found == spans else Share.SOME
