"""Batches and epochs. A batch comes into being where it leaves its DataLoader, whatever it was collated from."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from torchsan.probe import bus, optimizers
from torchsan.probe.frames import Stack, user_stack
from torchsan.probe.origins import CPU, How, Origin, origin_of, set_origin
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in

INDICES_KEPT = 16


@dataclass(eq=False)
class TrainingPass:
    """One pass over a DataLoader. Published once the script is seen to train between its batches."""

    loader: "weakref.ref[DataLoader[Any]]"
    stack: Stack
    first_indices: list[Any] = field(default_factory=list)
    step: int | None = None
    is_published: bool = False


_created: "weakref.WeakKeyDictionary[DataLoader[Any], Stack]" = weakref.WeakKeyDictionary()
_latest: list[Stack] = []


def creation_of(loader: "DataLoader[Any]") -> Stack:
    return _created.get(loader, ()) if type(loader).__hash__ is not None else ()


def latest_loader_stack() -> Stack:
    """Where the DataLoader was created that gave the latest batch."""
    return _latest[0] if _latest else ()


def install(patches: Patches) -> None:
    patches.wrap(DataLoader, "__init__", _init)
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", _next_batch)
    patches.wrap(dataloader._BaseDataLoaderIter, "_next_index", _next_index)
    patches.wrap(dataloader._BaseDataLoaderIter, "__init__", _start)
    patches.wrap(dataloader._BaseDataLoaderIter, "_reset", _start)
    patches.on_undo(_latest.clear)


def _init(original: Callable[..., None], loader: "DataLoader[Any]", /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    if type(loader).__hash__ is not None:
        _created[loader] = user_stack()


def _start(
    original: Callable[..., None], iterator: Any, loader: "DataLoader[Any]", /, *args: Any, **kwargs: Any
) -> None:
    iterator._torchsan_pass = TrainingPass(weakref.ref(loader), user_stack())
    original(iterator, loader, *args, **kwargs)


def _next_index(original: Callable[..., Any], iterator: Any) -> Any:
    indices, this_pass = original(iterator), getattr(iterator, "_torchsan_pass", None)
    if this_pass and len(kept := this_pass.first_indices) < INDICES_KEPT:
        kept += [index for index in (indices if isinstance(indices, list) else [indices]) if type(index) is int]
    return indices


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    batch = original(iterator)
    stack = user_stack()
    for tensor in tensors_in(batch):
        if (origin := origin_of(tensor)).place == CPU:
            set_origin(tensor, Origin(CPU, How.BATCH, stack, is_pinned=origin.is_pinned))
    if (this_pass := getattr(iterator, "_torchsan_pass", None)) and (loader := this_pass.loader()) is not None:
        _latest[:] = [creation_of(loader)]
        has_trained = this_pass.step is not None and this_pass.step < optimizers.steps_done
        this_pass.step = optimizers.steps_done
        if has_trained and torch.is_grad_enabled() and not this_pass.is_published:
            this_pass.is_published = True
            bus.publish(this_pass)
    return batch
