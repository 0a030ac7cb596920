"""Ask Accelerate's state whether it shards a sampler. It shards each loader that it prepares, and does not say so."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

from torchsan.remedies._loaders import parts_of
from torchsan.remedies._ranks import Ranks


def is_in_use() -> bool:
    """Whether this process has made an `Accelerator`."""
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized()


@dataclass(frozen=True)
class PreparedLoader:
    loader: Any
    finished_passes: int
    """The number that Accelerate gives to `set_epoch` when a pass begins."""
    open_passes: int
    """A pass that was left early stays open."""

    @property
    def progress(self) -> object:
        """Return a value that changes whenever a pass begins or ends, and keeps neither loader nor workers alive."""
        return weakref.ref(self.loader), self.finished_passes, self.open_passes

    @property
    def is_idle(self) -> bool:
        """Whether another rank reads the sampler for this rank."""
        return self.is_dispatching and Ranks().own != 0

    @property
    def parts(self) -> list[Any]:
        return parts_of(getattr(self.loader, "sampler", None), getattr(self.loader, "batch_sampler", None))

    @property
    def is_dispatching(self) -> bool:
        """Whether rank 0 alone reads the sampler, for all ranks."""
        return isinstance(self.loader, sys.modules["accelerate.data_loader"].DataLoaderDispatcher)

    @property
    def splits_batches(self) -> bool:
        """Whether the ranks share one batch in a step."""
        return any(getattr(part, "split_batches", False) for part in (self.loader, *self.parts))

    @property
    def skips_batches(self) -> bool:
        """Whether the loader comes from `skip_first_batches`."""
        return any(getattr(part, "skip_batches", 0) for part in (self.loader, *self.parts))

    @property
    def is_ahead(self) -> bool:
        """Whether the loader holds a step that the training loop has yet to get."""
        return not (self.loader.end_of_dataloader or self.loader.use_stateful_dataloader)


def loader_reading(sampler: object) -> PreparedLoader | None:
    """The prepared loader that last began a pass over the sampler, and has not come to its end."""
    state = sys.modules.get("accelerate.state")
    loaders = [each for each in state.GradientState().dataloader_references if each is not None] if state else []
    for loader in reversed(loaders):
        prepared = PreparedLoader(loader, loader.iteration, loaders.count(loader))
        if any(part is sampler for part in prepared.parts):
            return prepared
    return None
