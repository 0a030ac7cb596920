"""A distributed sampler that thins out the commonest samples."""

import operator
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from torchsan.remedies import _accelerate
from torchsan.remedies._ranks import Exchange, Ranks, is_distributed
from torchsan.remedies._strata import Shares, stratify

STATE_VERSION = 1
CHUNK = 65536
"""So many indices at a time become Python ints."""


@dataclass
class _Pass:
    """Positions count the samples of all ranks, so a job can resume on another number of them."""

    epoch: int
    start: int
    position: int


class RebalancedSampler(DistributedSampler[int]):
    """Draws a rebalanced subset afresh in each epoch, and deals it out to the ranks in equal, disjoint parts.

    `labels` has one entry per sample of the dataset. Give either `keep_rates`, the share of each class to keep, or
    `proportions`, each class's share of the result. A key is a class, or a predicate that takes all the labels and
    returns one bool per sample. A sample belongs to the first key that it matches.

    Every rank must build the sampler, with the same arguments. With `num_replicas` and `rank` it does not communicate.
    """

    shuffle = drop_last = True

    # The base class is what keeps Lightning from sharding again. Its constructor needs the process group too early.
    def __init__(
        self,
        labels: torch.Tensor | Collection[Any],
        *,
        keep_rates: Shares | None = None,
        proportions: Shares | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self._num_replicas, self._rank = num_replicas, rank
        self._has_compared = False
        with Exchange(Ranks()) if self._must_compare() else nullcontext():
            if (num_replicas is None) != (rank is None):
                raise ValueError("pass both `num_replicas` and `rank`, or neither")
            if not 0 <= self.rank < self.num_replicas:
                raise ValueError(f"there is no rank {rank} among {num_replicas}")
            self.seed, self.epoch = operator.index(seed), 0
            self._strata = stratify(labels, keep_rates, proportions)
        self._digest, self._drawn = self._strata.digest(), sum(self._strata.quotas)
        self._pass = _Pass(0, 0, 0)
        self._resumed: _Pass | None = None
        self._check_ranks()

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return Ranks().count if self._num_replicas is None else self._num_replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        return Ranks().own if self._rank is None else self._rank

    def __len__(self) -> int:
        """That of a whole epoch, also when resuming within one."""
        self._check_size()
        return self._drawn // self.num_replicas * (self.num_replicas if _accelerate.is_sharding() else 1)

    def __iter__(self) -> Iterator[int]:
        self._check_ranks()
        if self._resumed is not None and self._resumed.epoch != self.epoch:
            self._resumed = None
        start = self._resumed.position if self._resumed else 0
        current = self._pass = _Pass(self.epoch, start, start)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {self.epoch}".encode()))
        remaining = self._strata.draw(generator)[start:]
        remaining = remaining[: len(remaining) - len(remaining) % self.num_replicas]
        first, stride = (0, 1) if _accelerate.is_sharding() else (self.rank, self.num_replicas)
        for chunk in remaining[first::stride].split(CHUNK):
            for index in chunk.tolist():
                current.position += stride
                yield index
        self.epoch, self._resumed = current.epoch + 1, None

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's draw. Without this call, each pass that runs to its end moves on by one epoch."""
        if _accelerate.is_starting_a_pass():
            return
        self.epoch = operator.index(epoch)
        if epoch != self._pass.epoch:
            self._pass = _Pass(self.epoch, 0, 0)

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """Where to resume. It is the same on every rank.

        DataLoader workers and Accelerate read ahead of the training loop. With those, pass as `consumed` the number of
        samples that this rank has trained on since its loop over the loader began.
        """
        position = self._pass.position
        if consumed is not None:
            most = (position - self._pass.start) // self.num_replicas
            # The last batch may be short, so a count of batches times their size may overshoot there.
            if consumed < 0 or (consumed > most and not self._is_at_end(position)):
                raise ValueError(f"`consumed` is {consumed}, but this pass has given the rank {most} samples")
            position = self._pass.start + min(consumed, most) * self.num_replicas
        return {
            "version": STATE_VERSION,
            "digest": self._digest,
            "seed": self.seed,
            "epoch": self._pass.epoch,
            "position": position,
        }

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """The next pass gives the rest of the saved epoch, or the next epoch if nothing was left."""
        if state_dict.get("version") != STATE_VERSION:
            raise ValueError(f"this is not the state of a `RebalancedSampler` in version {STATE_VERSION}")
        if state_dict["digest"] != self._digest:
            raise ValueError("this state was saved with other labels, `keep_rates` or `proportions`")
        self.seed, epoch, position = state_dict["seed"], state_dict["epoch"], state_dict["position"]
        self._pass = self._resumed = _Pass(epoch, position, position)
        self.epoch = epoch + self._is_at_end(position)

    def _is_at_end(self, position: int) -> bool:
        return self._drawn - position < self.num_replicas

    def _must_compare(self) -> bool:
        return self._num_replicas is None and is_distributed() and not self._has_compared

    def _check_ranks(self) -> None:
        """As soon as there is a process group. Lightning starts it only after the loader is built."""
        if self._must_compare() and not _accelerate.is_dispatching():
            with Exchange(Ranks(), "digest") as exchange:
                exchange.share(digest=self._digest ^ zlib.crc32(str(self.seed).encode()))
            if len(set(exchange["digest"])) > 1:
                raise ValueError("every rank must give the sampler the same labels, rates or proportions, and seed")
            self._has_compared = True
        self._check_size()

    def _check_size(self) -> None:
        if self._drawn < self.num_replicas:
            raise ValueError(f"an epoch has only {self._drawn} to deal out, fewer than the {self.num_replicas} ranks")
