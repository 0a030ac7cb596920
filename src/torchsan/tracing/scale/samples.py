"""Keep the samples that the ranks' DataLoaders collate, and feed their union to the run on one GPU."""

import contextlib
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from torchsan.compat.internals import LoaderIterator, batches_yielded, collation_of, pin_batch, set_collation
from torchsan.probe import core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.guard import for_script
from torchsan.probe.loop import progress
from torchsan.probe.patches import Patches
from torchsan.tracing.scale import steady
from torchsan.tracing.values import pack

Epoch = tuple[str, int, int]
"""One pass over a DataLoader: the line that took its first batch, and how many had begun there to train."""


class Fetched(NamedTuple):
    epoch: Epoch
    position: int
    samples: bytes


@dataclass
class Parcel:
    """A batch with the samples that it was made from, on its way from a worker."""

    batch: Any
    samples: bytes | None
    size: int

    def pin_memory(self) -> "Parcel":
        return Parcel(pin_batch(self.batch), self.samples, self.size)


@dataclass
class Collation:
    collate: Callable[[Any], Any]
    is_batched: bool

    def __call__(self, samples: Any) -> Parcel:
        packed = None
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            packed = pack(samples) if self.is_batched and type(samples) is list else None
        return Parcel(self.steadily(samples), packed, len(samples) if packed else 0)

    def steadily(self, samples: Any) -> Any:
        steady.thread.is_collating = True
        try:
            return self.collate(samples)
        finally:
            steady.thread.is_collating = False


class Samples:
    def __init__(self) -> None:
        self.kept: list[Fetched] = []
        self.stretch = 0.0
        """How many times its own batch size the run on one GPU was fed. 0 until it has been."""
        self.own_size = 0
        self.has_own = False
        """Whether it has had a batch that the ranks did not."""
        self._to_feed: dict[Epoch, list[list[bytes]]] | None = None
        self._begun: Counter[tuple[str, int]] = Counter()
        self._epochs: WeakKeyDictionary[Any, tuple[Epoch, list[list[bytes]] | None]] = WeakKeyDictionary()

    def feed(self, fetched: list[Fetched], group: int) -> None:
        """Take all ranks' batches in the ranks' order. Equal ones, as under tensor parallelism, count once."""
        by_epoch = defaultdict(list)
        for epoch, _, samples in sorted(fetched, key=lambda batch: batch.position):
            by_epoch[epoch].append(samples)
        self._to_feed = {
            epoch: [list(dict.fromkeys(batches[start : start + group])) for start in range(0, len(batches), group)]
            for epoch, batches in by_epoch.items()
        }

    def next_batch(self, original: Callable[[Any], Any], iterator: Any) -> Any:
        position = batches_yielded(iterator)
        if not position or iterator not in self._epochs:
            line = next(((site.file, site.line) for site in user_stack()), ("", 0))
            # A framework may skip a validation after an epoch that we have shortened, so those do not count.
            epoch = *line, self._begun[line] if torch.is_grad_enabled() else -1
            self._begun[line] += torch.is_grad_enabled()
            self._epochs[iterator] = epoch, (self._to_feed or {}).get(epoch)
        epoch, shares = self._epochs[iterator]
        try:
            parcel = original(iterator)
        except StopIteration:
            if not shares:
                raise
            parcel = Parcel(None, None, 0)
        if not isinstance(parcel, Parcel):  # A subclass has collated it in its own way.
            return parcel
        if self._to_feed is None and parcel.samples and torch.is_grad_enabled():
            self.kept.append(Fetched(epoch, position, parcel.samples))
        if shares is None or not (shares or self._has_ended(epoch)):
            self.has_own |= torch.is_grad_enabled()
            return parcel.batch
        if not shares:
            for_script(next, iter(()))  # Ends the pass.
        samples = [sample for share in shares.pop(0) for sample in pickle.loads(share)]
        if not self.stretch and parcel.size:
            self.stretch, self.own_size = len(samples) / parcel.size, parcel.size
        return for_script(collation_of(iterator)[0].steadily, samples)

    def _has_ended(self, epoch: Epoch) -> bool:
        """Whether the ranks went on to another pass. If not, they were stopped, and this run's own samples follow."""
        return any(other[:2] == epoch[:2] and other > epoch for other in self._to_feed or {})


def install(patches: Patches) -> None:
    patches.wrap(LoaderIterator, "__init__", _start)
    patches.wrap(LoaderIterator, "_next_index", _sample)
    patches.wrap(LoaderIterator, "__next__", lambda *call: core.of_episode(Samples).next_batch(*call))


def _sample(original: Callable[[Any], Any], iterator: Any) -> Any:
    """Keep a sampler's draws from counting as noise, where it runs ahead for the workers."""
    was_loading, progress.thread.is_loading = progress.thread.is_loading, True
    try:
        return original(iterator)
    finally:
        progress.thread.is_loading = was_loading


def _start(original: Callable[..., None], iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    original(iterator, *args, **kwargs)
    set_collation(iterator, Collation(*collation_of(iterator)))
