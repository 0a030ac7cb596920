"""Find the loaders that read a sampler, and ask what they have done. None of them tells the sampler."""

import gc
import multiprocessing
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


def parts_of(*samplers: object) -> list[Any]:
    """The samplers and batch samplers within the given ones, however they are nested."""
    parts: list[Any] = []
    pending = list(samplers)
    while pending:
        part = pending.pop()
        if isinstance(part, Iterable) and hasattr(part, "__dict__") and not any(part is known for known in parts):
            parts.append(part)
            pending += (value for name, value in vars(part).items() if name not in ("dataset", "data_source"))
    return parts


class FabricCounts:
    """Tells Fabric's calls of `set_epoch`, which only count its passes in this process, from the script's."""

    def __init__(self) -> None:
        self._loaders: list[weakref.ref[Any]] = []
        self._last: tuple[weakref.ref[Any], int] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FabricCounts, ()

    def claims(self, sampler: object, number: int) -> bool:
        """Whether this call of `set_epoch` is Fabric's. It calls once a pass, so a repeated number is the script's."""
        if number == 0:  # A new loader starts there, and the search is slow.
            modules = filter(None, map(sys.modules.get, ("lightning.fabric.wrappers", "lightning_fabric.wrappers")))
            loaders = _instances_of(*(module._FabricDataLoader for module in modules))
            self._loaders = [weakref.ref(each) for each in loaders if _holds(sampler, each._dataloader)]
        for loader in self._loaders:
            if getattr(loader(), "_num_iter_calls", None) == number and self._last != (loader, number):
                self._last = loader, number
                return True
        return False


def workers_starting(sampler: object, last: dict[str, Any] | None) -> dict[str, Any] | None:
    """The attributes of the iterator whose workers now begin a pass over the sampler.

    Holding these, and not the iterator, lets the workers end when the loop is left.
    """

    def is_starting(workers: dict[str, Any]) -> bool:
        return workers.get("_send_idx") == 0 and not workers["_shutdown"] and _holds(sampler, workers["_index_sampler"])

    if last and is_starting(last):  # Persistent workers.
        return last
    iterators = _instances_of(_MultiProcessingDataLoaderIter) if multiprocessing.active_children() else []
    return next((vars(each) for each in iterators if is_starting(vars(each))), None)


def batches_handed_over(workers: dict[str, Any]) -> int | None:
    """How many batches have left the iterator, or `None` if that is all that it has read."""
    return None if workers["_num_yielded"] == workers["_send_idx"] else int(workers["_num_yielded"])


def batch_size_around(sampler: object, parts: list[Any]) -> int:
    """How many of the sampler's indices make one batch."""
    batcher = next((part for part in parts if any(value is sampler for value in vars(part).values())), None)
    if batcher is None:
        return 1
    if not (size := getattr(batcher, "batch_size", None)):
        raise ValueError(
            "this loader has read ahead by an unknown amount; call `state_dict(consumed=n)`, where `n` counts the "
            "samples that this rank has trained on in this pass"
        )
    return int(size)


def _holds(sampler: object, holder: object) -> bool:
    return any(part is sampler for part in parts_of(holder))


def _instances_of(*classes: type) -> list[Any]:
    """List the instances of the classes. Each refers to its class, so the garbage collector can find it."""
    return [each for each in gc.get_referrers(*classes) if type(each) in classes] if classes else []
