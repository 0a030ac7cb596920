"""Storages on a GPU: what saving, loading, deepcopy and sharing between processes stand on."""

import functools
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.gpus import reducer_of
from torchsan.compat.internals import StorageBase
from torchsan.probe.code.frames import user_stack
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import CPU, How, Origin, stamp, storages_of
from torchsan.virtual.machine.devices import HOST, device_at, resolve, usable
from torchsan.virtual.operands import index_of

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]
Reducer = Callable[[Any], Reduced]


class _Thread(threading.local):
    is_sharing = False


_thread = _Thread()


def _new_storage(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    index = resolve(kwargs.get("device"))
    if index is None:
        return StorageBase.__new__(cls, *args, **kwargs)
    storage = StorageBase.__new__(cls, *args, **{**kwargs, "device": HOST})
    stamp(storage, Origin(index, How.LOADED, user_stack()))
    return storage


def _device(storage: Any) -> Any:
    real = StorageBase.device.__get__(storage)
    return device_at(storage._origin.device) if real == HOST and not _thread.is_sharing else real


def _as_on_host(stock: Reducer, shared: Any) -> Reduced:
    """Pickle as for the CPU, which shares the memory with the receiver as CUDA does."""
    _thread.is_sharing = True
    try:
        return stock(shared)
    finally:
        _thread.is_sharing = False


def _reduce_tensor(stock: Reducer, tensor: Tensor) -> Reduced:
    if index_of(tensor) == CPU:
        return stock(tensor)
    for storage in storages_of(tensor):
        facts_of(storage).goes_with_tensor = True
    return _as_on_host(stock, tensor)


def _reduce_storage(stock: Reducer, storage: Any) -> Reduced:
    """Pickle a storage once for all its tensors. torch refuses a GPU's storage that is sent by itself."""
    facts = facts_of(storage)
    if not facts.goes_with_tensor:
        return stock(storage)
    facts.goes_with_tensor = False
    return _rebuild_on_gpu, (storage._origin.device, *_as_on_host(stock, storage))


def _rebuild_on_gpu(index: int, rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    storage = rebuild(*args)
    stamp(storage, Origin(usable(index), How.LOADED, user_stack()))
    return storage


def install(patches: Patches) -> None:
    patches.set(torch.UntypedStorage, __new__=staticmethod(_new_storage), device=property(_device))
    reducers = {Tensor: _reduce_tensor, torch.nn.Parameter: _reduce_tensor, torch.UntypedStorage: _reduce_storage}
    for kind, reduce in reducers.items():
        stock = reducer_of(kind)
        ForkingPickler.register(kind, functools.partial(reduce, stock))
        patches.on_undo(functools.partial(ForkingPickler.register, kind, stock))
