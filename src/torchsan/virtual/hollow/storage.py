"""Hollow storages. They point into one reservation of address space, which costs nothing until it is written.

It reads as zeros and takes writes, so native code that is handed a hollow tensor cannot crash on it.
"""

import ctypes
import functools
import mmap
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.hollow import stock, storage_at
from torchsan.compat.internals import StorageBase, TensorBase
from torchsan.probe import core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import How, Origin, stamp
from torchsan.virtual.machine.block_cache import round_up
from torchsan.virtual.machine.devices import HOST, resolve
from torchsan.virtual.ops.layouts import Layout
from torchsan.virtual.unsupported import needs_real_gpu

MOST_FLOATS = 1 << 16
MOST_INTEGERS, MOST_BOOLEANS = 1 << 22, 1 << 26
"""Indices and masks stay real for longer, because scripts branch on them."""
ARENA_BYTES = 1 << 45
MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class _Arena:
    def __init__(self) -> None:
        try:
            self._memory = mmap.mmap(-1, ARENA_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        except OSError:
            what = "this system refuses the address space that --full-size reserves"
            needs_real_gpu(what, "lift `ulimit -v`, or set vm.overcommit_memory to 0")
        self._base, self._used = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)), 0
        self._lock = threading.Lock()

    def take(self, size: int) -> int:
        """Return an address that has not been given for long: tied weights are found by theirs."""
        with self._lock:
            start = self._used if self._used + size <= ARENA_BYTES else 0
            self._used = start + round_up(size + 1, 512)
        return self._base + start


_arena = functools.cache(_Arena)
"""It outlives every probe, as tensors may."""


def is_large(dtype: torch.dtype, elements: int) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return elements > max(MOST_FLOATS, 1)
    return elements > (MOST_BOOLEANS if dtype is torch.bool else MOST_INTEGERS)


def is_hollow(tensor: Tensor) -> bool:
    return facts_of(TensorBase.untyped_storage(tensor)).is_hollow


def is_made_up(tensor: Tensor) -> bool:
    return facts_of(TensorBase.untyped_storage(tensor)).is_made_up


def hollow_storage(size: int) -> Any:
    if size > ARENA_BYTES:
        raise RuntimeError(f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {size} bytes")
    storage = storage_at(_arena().take(size), HOST, size)
    facts = facts_of(storage)
    facts.is_hollow = facts.is_made_up = True
    return storage


def tensor_on(storage: Any, layout: Layout) -> Tensor:
    tensor: Tensor = stock.empty(0, dtype=layout.dtype, device=HOST)
    TensorBase.set_(tensor, storage, 0, layout.shape, layout.strides)
    return tensor


def _resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
    """Resize a hollow storage in name only, since its memory is borrowed. FSDP frees and regains weights this way."""
    if not facts_of(storage).is_hollow:
        return original(storage, size)
    if size > StorageBase.nbytes(storage):
        needs_real_gpu("--full-size cannot grow the storage of a large tensor", "create the tensor at its final size")
    vars(storage)["nbytes"] = lambda: size
    if on_stamp := core.current.on_stamp:
        on_stamp(storage)
    return storage


def install(patches: Patches) -> None:
    new = torch.UntypedStorage.__new__

    def new_storage(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """Make a large storage hollow. `deepcopy` and `torch.load` ask for one by its size."""
        is_sized = len(args) == 1 and type(args[0]) is int and is_large(torch.uint8, args[0])
        if not is_sized or (index := resolve(kwargs.get("device") or HOST)) is None:
            return new(cls, *args, **kwargs)
        stamp(storage := hollow_storage(args[0]), Origin(index, How.LOADED, user_stack()))
        return storage

    patches.set(torch.UntypedStorage, __new__=staticmethod(new_storage))
    patches.wrap(torch.UntypedStorage, "resize_", _resize)
