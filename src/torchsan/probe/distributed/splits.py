"""Log which samples a rank has chosen for a sampler that divides them among all ranks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, Subset
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.probe import bus, core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.fingerprints import digest_of
from torchsan.probe.events.loop import PassBegins
from torchsan.probe.loop.loaders import creation_of
from torchsan.probe.patches import Patches

INDICES_COMPARED, MOST_DEPTH, WORLD = 256, 4, 0


class _Unlogged(WeakIdKeyDictionary):
    """The stack that made each subset."""


def install(patches: Patches) -> None:
    patches.wrap(Subset, "__init__", _init)
    bus.subscribe(PassBegins, _on_pass)


def _init(original: Callable[..., None], subset: "Subset[Any]", /, *args: Any, **kwargs: Any) -> None:
    original(subset, *args, **kwargs)
    core.of_probe(_Unlogged)[subset] = user_stack()


def _on_pass(event: PassBegins) -> None:
    me, loader = rank.current(), event.loader
    if me is None or me.world == 1:
        return
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    # The names of torch's samplers, and of Accelerate's.
    if any(getattr(each, name, None) == me.world for each in samplers for name in ("num_replicas", "num_processes")):
        for subset in _subsets_in(loader.dataset, MOST_DEPTH):
            if stack := core.of_probe(_Unlogged).pop(subset, None):
                first = itertools.islice(subset.indices, INDICES_COMPARED)
                digest = digest_of([f"{int(index) if isinstance(index, Tensor) else index}," for index in first])
                me.share(WORLD, "split", me.new_name("split", stack), {"indices": digest}, stack, creation_of(loader))


def _subsets_in(dataset: object, depth: int) -> Iterator["Subset[Any]"]:
    """Yield the subsets that a dataset is, wraps or chains, innermost first."""
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        for part in value[:INDICES_COMPARED] if type(value) is list else [value]:
            if isinstance(part, Dataset):
                yield from _subsets_in(part, depth - 1)
    if isinstance(dataset, Subset):
        yield dataset
