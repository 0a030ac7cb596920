"""`--batches`: shorten each DataLoader epoch, and keep what makes an epoch's end go wrong.

The short last batch stays. Ranks with equal numbers of batches stay equal, and ranks with unequal ones stay unequal.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchsan.compat.internals import index_sampler_property
from torchsan.probe.distributed import rank
from torchsan.probe.patches import Patches

LOOK_AHEAD = 1000
"""A stream's length is known only once it ends. One that is longer than this counts as endless."""


class ShortEpochs:
    def __init__(self, wanted: int) -> None:
        self._wanted = wanted
        self._lengths: dict[int, int] = {}

    def install(self, patches: Patches) -> None:
        stock = index_sampler_property(DataLoader).fget

        def index_sampler(loader: "DataLoader[Any]") -> Any:
            sampler = stock(loader)
            return sampler if _is_stream(loader, sampler) else _Shortened(sampler, self.length_for)

        def iterate(original: Callable[..., Iterator[Any]], loader: "DataLoader[Any]") -> Iterator[Any]:
            return self._shortened_stream(original(loader)) if _is_stream(loader, stock(loader)) else original(loader)

        patches.set(DataLoader, _index_sampler=property(index_sampler))
        patches.wrap(DataLoader, "__iter__", iterate)

    def length_for(self, full: int) -> int:
        """Return the short length for a full one. Each full length claims its own in the ranks' store, with no wait."""
        if (me := rank.current()) is None:
            return min(full, self._wanted)
        if full not in self._lengths:
            store = me.store

            def claimant(length: int) -> int:
                return int(store.compare_set(f"torchsan/batches/{length}", "", str(full)))

            nearest = min(full, self._wanted)
            shorter, longer = range(nearest - 1, 0, -1), range(nearest + 1, full + 1)
            order = itertools.chain([nearest], *((shorter, longer) if full < claimant(nearest) else (longer, shorter)))
            self._lengths[full] = next((length for length in order if claimant(length) == full), full)
        return self._lengths[full]

    def _shortened_stream(self, batches: Iterator[Any]) -> Iterator[Any]:
        first = list(itertools.islice(batches, 2 * self._wanted + 8))
        rest = deque(enumerate(itertools.islice(batches, LOOK_AHEAD), len(first) + 1), maxlen=1)
        if first:
            full, last = rest[0] if rest else (len(first), first[-1])
            yield from first[: self.length_for(full) - 1]
            yield last


def _is_stream(loader: "DataLoader[Any]", sampler: Any) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return True
    try:
        len(sampler)
    except (TypeError, NotImplementedError):
        return True
    return False


class _Shortened:
    def __init__(self, sampler: Any, length_for: Callable[[int], int]) -> None:
        self._sampler, self._length_for = sampler, length_for

    def __len__(self) -> int:
        return self._length_for(len(self._sampler))

    def __iter__(self) -> Iterator[Any]:
        return _first_and_last(iter(self._sampler), len(self))


def _first_and_last(batches: Iterable[Any], count: int) -> Iterator[Any]:
    yield from itertools.islice(batches, max(count - 1, 0))
    yield from deque(batches, maxlen=1)
