"""Observe batches and epochs. A batch's origin is where it leaves its DataLoader, whatever it was collated from."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchsan.compat.internals import LoaderIterator, batches_yielded
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import Batch, BatchRequested, NoBatch, PassBegins
from torchsan.probe.loop.progress import thread
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU, How, Origin, origin_of, set_origin
from torchsan.probe.values import tensors_in

INDICES_KEPT = 16


@dataclass(eq=False)
class TrainingPass:
    """One pass over a DataLoader. Published once the script is seen to train between its batches."""

    loader: "weakref.ref[DataLoader[Any]]"
    stack: Stack
    kept: object = None
    """The loader, which nothing else holds in `for batch in DataLoader(...)`. Not one that holds its own iterator."""
    first_indices: list[Any] = field(default_factory=list)
    step: int | None = None
    is_published: bool = False


class _Loaders:
    def __init__(self) -> None:
        self.created: weakref.WeakKeyDictionary[DataLoader[Any], Stack] = weakref.WeakKeyDictionary()
        self.latest: Stack = ()


def creation_of(loader: "DataLoader[Any]") -> Stack:
    return core.of_probe(_Loaders).created.get(loader, ()) if type(loader).__hash__ is not None else ()


def latest_loader_stack() -> Stack:
    """Where the DataLoader was created that gave the latest batch."""
    return core.of_probe(_Loaders).latest


def install(patches: Patches) -> None:
    patches.wrap(DataLoader, "__init__", _init)
    patches.wrap(LoaderIterator, "__next__", _next_batch)
    if bus.is_wanted(TrainingPass):
        patches.wrap(LoaderIterator, "_next_index", _next_index)
    patches.wrap(LoaderIterator, "__init__", _start)
    patches.wrap(LoaderIterator, "_reset", _start)


def _init(original: Callable[..., None], loader: "DataLoader[Any]", /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    if type(loader).__hash__ is not None:
        core.of_probe(_Loaders).created[loader] = user_stack()


def _start(
    original: Callable[..., None], iterator: Any, loader: "DataLoader[Any]", /, *args: Any, **kwargs: Any
) -> None:
    kept = None if loader.persistent_workers else loader
    iterator._torchsan_pass = TrainingPass(weakref.ref(loader), user_stack(), kept)
    bus.publish(PassBegins(loader))
    original(iterator, loader, *args, **kwargs)


def _next_index(original: Callable[..., Any], iterator: Any) -> Any:
    indices, this_pass = original(iterator), getattr(iterator, "_torchsan_pass", None)
    if this_pass and len(kept := this_pass.first_indices) < INDICES_KEPT:
        kept += [index for index in (indices if isinstance(indices, list) else [indices]) if type(index) is int]
    return indices


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    if bus.is_heard(BatchRequested):
        bus.publish(BatchRequested())
    was_loading, thread.is_loading = thread.is_loading, True
    try:
        batch = original(iterator)
    except Exception as error:
        bus.publish(NoBatch(is_end=isinstance(error, StopIteration)))
        raise
    finally:
        thread.is_loading = was_loading
    stack = user_stack()
    for tensor in tensors_in(batch):
        if (origin := origin_of(tensor)).place == CPU:
            set_origin(tensor, Origin(CPU, How.BATCH, stack, is_pinned=origin.is_pinned))
    if (this_pass := getattr(iterator, "_torchsan_pass", None)) and (loader := this_pass.loader()) is not None:
        core.of_probe(_Loaders).latest = creation_of(loader)
        has_trained = this_pass.step is not None and this_pass.step < core.steps_done()
        this_pass.step = core.steps_done()
        if has_trained and torch.is_grad_enabled() and not this_pass.is_published:
            this_pass.is_published = True
            bus.publish(this_pass)
    if bus.is_heard(Batch):
        bus.publish(Batch(batch, batches_yielded(iterator), this_pass and this_pass.loader()))
    return batch
