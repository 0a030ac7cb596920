"""Ask Accelerate's state whether it shards a sampler. It shards each loader that it prepares, and does not say so."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


def is_in_use() -> bool:
    """Whether this process has made an `Accelerator`."""
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


@dataclass(frozen=True)
class PreparedLoader:
    loader: Any
    batcher: Any
    """What holds the sampler and makes batches of it."""

    @property
    def is_dispatching(self) -> bool:
        """Whether rank 0 alone reads the sampler, for all ranks."""
        return isinstance(self.loader, sys.modules["accelerate.data_loader"].DataLoaderDispatcher)

    @property
    def finished_passes(self) -> int:
        """The number that Accelerate gives to `set_epoch` when a pass begins."""
        return int(self.loader.iteration)

    def trained_on(self, read: int, ranks: int) -> int:
        """How many of the samples that were read have reached the training loop. Accelerate reads one step ahead."""
        if self.loader.end_of_dataloader or self.loader.use_stateful_dataloader or not read:
            return read
        size: int | None = getattr(self.batcher, "batch_size", None)
        if self.loader.num_workers or not size:
            raise ValueError(
                "this loader has read ahead by an unknown amount; call `state_dict(consumed=n)`, where `n` counts the "
                "samples that this rank has trained on in this pass"
            )
        if not any(getattr(part, "split_batches", False) for part in (self.loader, *_parts_of(self.loader))):
            size *= ranks
        return (read - 1) // size * size


def loader_reading(sampler: object) -> PreparedLoader | None:
    """The prepared loader that has begun a pass over the sampler, and has not come to its end."""
    state = sys.modules.get("accelerate.state")
    for loader in filter(lambda each: each is not None, state.GradientState().dataloader_references if state else ()):
        for part in _parts_of(loader):
            if any(value is sampler for value in vars(part).values()):
                return PreparedLoader(loader, part)
    return None


def _parts_of(loader: Any) -> list[Any]:
    """The samplers and batch samplers of a loader, however they are nested."""
    parts: list[Any] = []
    pending = [getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    while pending:
        part = pending.pop()
        is_new = not any(part is known for known in (getattr(loader, "dataset", None), *parts))
        if is_new and isinstance(part, Iterable) and hasattr(part, "__dict__"):
            parts.append(part)
            pending += vars(part).values()
    return parts
