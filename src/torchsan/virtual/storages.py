"""Storages on a GPU: what saving, loading, deepcopy and sharing between processes stand on."""

import pickle
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.internals import StorageBase
from torchsan.probe.frames import user_stack
from torchsan.probe.origins import CPU, How, Origin, set_origin
from torchsan.probe.patches import Patches
from torchsan.virtual.devices import HOST, device_at, resolve, usable
from torchsan.virtual.operands import index_of


class _Thread(threading.local):
    is_sharing = False


_thread = _Thread()


def _new_storage(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    index = resolve(kwargs.get("device"))
    if index is None:
        return StorageBase.__new__(cls, *args, **kwargs)
    storage = StorageBase.__new__(cls, *args, **{**kwargs, "device": HOST})
    storage._origin = Origin(index, How.LOADED, user_stack())
    return storage


def _device(storage: Any) -> Any:
    real = StorageBase.device.__get__(storage)
    return device_at(storage._origin.device) if real == HOST and not _thread.is_sharing else real


def _reducer(stock: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def reduce(tensor: Tensor) -> Any:
        """CUDA shares a GPU tensor's memory with the receiver, and so does the CPU's way."""
        if _thread.is_sharing or index_of(tensor) == CPU:
            return stock(tensor)
        _thread.is_sharing = True
        try:
            return _rebuild_on_gpu, (bytes(ForkingPickler.dumps(tensor)), index_of(tensor))
        finally:
            _thread.is_sharing = False

    return reduce


def _rebuild_on_gpu(shared: bytes, index: int) -> Tensor:
    tensor: Tensor = pickle.loads(shared)
    set_origin(tensor, Origin(usable(index), How.LOADED, user_stack()))
    return tensor


def install(patches: Patches) -> None:
    patches.set(torch.UntypedStorage, __new__=staticmethod(_new_storage), device=property(_device))
    for kind in Tensor, torch.nn.Parameter:
        stock = ForkingPickler._extra_reducers[kind]  # type: ignore[attr-defined]
        ForkingPickler.register(kind, _reducer(stock))
        patches.on_undo(lambda kind=kind, stock=stock: ForkingPickler.register(kind, stock))  # type: ignore[misc]
