"""Allocate each GPU's memory, and run out of it: the GPU's, and the host's in good time.

The allocator hears of each storage that is stamped, and costs nothing while it rests. It counts in the first steps,
which set the peak of most programs, and for good if there is a chosen size, a listener, or a script that asks.
"""

import gc
import math
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchsan.compat.hollow import running_node
from torchsan.compat.internals import StorageBase, all_storages, no_torch_function
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, sites_of
from torchsan.probe.code.handlers import would_be_handled
from torchsan.probe.code.scene import Scene
from torchsan.probe.core import of_probe
from torchsan.probe.events.faults import Holder, OutOfMemory, refuse
from torchsan.probe.events.gpu import Allocated, CountResumed, Released
from torchsan.probe.events.loop import Step
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import CPU, Origin
from torchsan.stored.sizes import in_units
from torchsan.virtual.machine import host_memory, streams
from torchsan.virtual.machine.block_cache import round_up
from torchsan.virtual.machine.devices import HOST, Machine
from torchsan.virtual.machine.ledger import Account, Ledger
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.unsupported import needs_real_gpu

BLOCK = 512
"""CUDA's allocator rounds each size up to a multiple."""
FIRST_STEPS, FIRST_ALLOCATIONS = 2, 20_000
HOST_RESERVE, HOST_CHECK_EVERY = 256 << 20, 32 << 20
FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint")
HOST_REFUSED = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")
EXEMPT_NODE = "torchsan.exempt"
"""Set in the metadata of an autograd node whose allocations are not counted."""
SHRINK = "rehearse with --full-size, which keeps no values in large tensors, or with a smaller model or batch"


class Lease(weakref.ref[Any]):
    """A storage's share of its GPU."""

    __slots__ = ("gpu", "key", "site", "size")
    gpu: int
    key: int
    site: Site | None
    size: int


class _Thread(threading.local):
    exempted: weakref.WeakSet[Any] | None = None
    """Inside `exempt`: the storages that have gone uncounted."""


class Allocator:
    def __init__(self, limit: int | None = None) -> None:
        options = core.current.options
        self.capacity = limit or of_probe(Machine).model.total_memory
        self.is_wanted = bool(limit or options.gpu_model)
        self._is_full_size, self._is_limited = options.full_size, True
        self._ledger = of_probe(Ledger)
        self._leases: dict[int, Lease] = {}
        self._allocations = self._since_host_check = 0

    def account_of(self, index: int) -> Account:
        """Bring the figures up to date, and count from now on."""
        self.is_wanted = True
        if core.current.on_stamp is None:
            core.current.on_stamp = self.note
            for storage in all_storages():
                self._enter(storage, is_new=False)
            bus.publish(CountResumed())
        self._catch_up()
        return self._ledger.accounts[index]

    def on_step(self, step: Step) -> None:
        if step.count >= FIRST_STEPS and core.current.on_stamp:
            self._rest_unless_wanted()

    def _rest_unless_wanted(self) -> None:
        self.is_wanted = self.is_wanted or bus.is_wanted(Allocated, Released)
        if not self.is_wanted:
            core.current.on_stamp = None

    def close(self) -> None:
        """Drop the leases, so that no later probe hears of their release."""
        core.current.on_stamp = None
        self._leases.clear()

    def note(self, storage: Any) -> None:
        """Count a storage that has been given a device or a new size, and refuse it if it does not fit."""
        if _thread.exempted is not None:
            _thread.exempted.add(storage)
            return
        if _is_in_exempt_node() or (grown := self._enter(storage)) <= 0:
            return
        self._allocations += 1
        if self._allocations > FIRST_ALLOCATIONS and not self.is_wanted:
            self._rest_unless_wanted()
        self._check(storage._origin.device, grown, is_counted=True)

    def refuse_in_advance(self, index: int, size: int) -> None:
        """Refuse an allocation in advance, if it would not fit."""
        if index < 0:  # A model is being built. A buffer that is never filled may be larger than the host.
            self._check_host(index, size, min(size, HOST_RESERVE))
        elif _thread.exempted is None:
            self._check(index, round_up(size, BLOCK), is_counted=False)

    def _enter(self, storage: Any, *, is_new: bool = True) -> int:
        """Open, move or resize the storage's lease. Return by how many bytes its GPU has filled."""
        origin: Origin = storage._origin
        is_on_gpu = origin.device != CPU and StorageBase.device.__get__(storage).type == "cpu"
        lease = self._leases.get(id(storage))
        if lease is not None and not (is_on_gpu and lease.gpu == origin.device):
            self._release(lease)
            lease = None
        if not is_on_gpu:
            return 0
        if lease is None:
            lease = self._leases[id(storage)] = Lease(storage, self._release)
            lease.key, lease.gpu, lease.size = id(storage), origin.device, 0
            site, library = sites_of(sys._getframe()) if is_new else (None, None)
            lease.site = site or origin.site or library
        return self._resize_lease(lease, _size_of(storage))

    def _release(self, lease: Lease) -> None:
        self._leases.pop(lease.key, None)
        self._resize_lease(lease, 0)

    def _resize_lease(self, lease: Lease, size: int) -> int:
        """Enter the change, and publish it even where the bus is muted: accounts must balance. Return the growth."""
        before, lease.size, account = lease.size, size, self._ledger.accounts[lease.gpu]
        if before and before != size:
            account.release(lease.key, before)
            if bus.is_heard(Released) or bus.is_muted():
                bus.publish(Released(lease.key, lease.gpu, before), even_if_muted=True)
        if size and before != size:
            account.allocate(lease.key, size, streams.current_id(lease.gpu).number)
            if bus.is_heard(Allocated) or bus.is_muted():
                bus.publish(Allocated(lease.key, lease.gpu, size, lease.site), even_if_muted=True)
        return size - before

    def _catch_up(self) -> None:
        """Measure every storage again, since C++ resizes them unseen."""
        for lease in list(self._leases.values()):
            if (storage := lease()) is not None:
                self._resize_lease(lease, _size_of(storage))

    def _check(self, index: int, size: int, *, is_counted: bool) -> None:
        account, more = self._ledger.accounts[index], 0 if is_counted else size
        allowed = int(self.capacity * account.fraction)
        if account.bytes.current + more > allowed and self._is_limited and not bus.is_muted():
            gc.collect()  # A script that tries again after the error must not pay for our frames.
            self._catch_up()
            if account.bytes.current + more > allowed:
                self._exhaust(index, size, account.bytes.current + more - size, allowed)
        self._check_host(index, size, more)

    def _check_host(self, index: int, size: int, more: int) -> None:
        self._since_host_check += 0 if self._is_full_size else size
        if self._since_host_check >= HOST_CHECK_EVERY:
            self._since_host_check = 0
            if (left := host_memory.available_memory()) is not None and left - more < HOST_RESERVE:
                self.give_up(index, size)

    def _exhaust(self, index: int, wanted: int, held: int, allowed: int) -> None:
        account = self._ledger.accounts[index]
        sizes, counts = Counter[Site | None](), Counter[Site | None]()
        for lease in list(self._leases.values()):
            if lease.gpu == index and lease.size:
                sizes[lease.site] += lease.size
                counts[lease.site] += 1
        message = (
            f"CUDA out of memory. Tried to allocate {in_units(wanted)}. GPU {index} has a total capacity of "
            f"{in_units(self.capacity)} of which {in_units(max(self.capacity - held, 0))} is free. Of the allocated "
            f"memory {in_units(held)} is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
        )
        holders = [Holder(site, size, counts[site]) for site, size in sizes.most_common()]
        # A full-size rehearsal goes on to its peak, unless the script is ready to try again with less.
        if not self._is_full_size or would_be_handled(torch.OutOfMemoryError(message), Scene.here()):
            account.times_exhausted += 1
            account.bytes.peak = min(account.bytes.peak, allowed)
            refuse(OutOfMemory(torch.OutOfMemoryError(message), index, wanted, held, allowed, holders))
        self._is_limited = False  # Once is enough.

    def give_up(self, index: int, size: int) -> None:
        what = f"this machine's own memory is running out, at an allocation of {in_units(size)}"
        what += f" on cuda:{index}" * (index >= 0)
        needs_real_gpu(what, SHRINK)


_thread = _Thread()


def _size_of(storage: Any) -> int:
    return round_up(max(storage.nbytes() + facts_of(storage).surplus, 0), BLOCK)


def _is_in_exempt_node() -> bool:
    """Gradients are enabled where such a node only sets off the recomputation of a checkpoint."""
    node = running_node()
    return node is not None and not torch.is_grad_enabled() and node.metadata.get(EXEMPT_NODE, False)


def _resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
    """Count a resized storage anew. FSDP frees and regains its weights this way."""
    result = original(storage, size)
    if on_stamp := core.current.on_stamp:
        on_stamp(storage)
    return result


@contextmanager
def exempt() -> Iterator[weakref.WeakSet[Any]]:
    """Count nothing inside: these are torchsan's own copies, or the intermediates of what CUDA fuses."""
    previous, _thread.exempted = _thread.exempted, weakref.WeakSet()
    try:
        yield _thread.exempted
    finally:
        _thread.exempted = previous


def is_counting() -> bool:
    return core.current.on_stamp is not None and _thread.exempted is None


def uncounted(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values in a form that torchsan can keep without adding to a virtual GPU's peak."""
    if not is_counting():
        return tensor.detach()
    with bus.muted(), no_torch_function(), exempt():
        return tensor.detach().clone()


def check_factory(call: OperatorCall, origin: Origin) -> None:
    """Check a large tensor's size before it is filled, when it may be too late for the host."""
    if call.kwargs.get("device") not in (None, HOST):
        return
    elements = math.prod(next(value for value in call.args if isinstance(value, list)))
    if (size := elements * (call.kwargs.get("dtype") or torch.get_default_dtype()).itemsize) >= HOST_CHECK_EVERY:
        of_probe(Allocator).refuse_in_advance(origin.place, size)


def refuse_if_host_did(error: Exception, index: int) -> None:
    if refused := HOST_REFUSED.search(str(error)):
        of_probe(Allocator).refuse_in_advance(index, int(refused[1]))
        of_probe(Allocator).give_up(index, int(refused[1]))


def install(patches: Patches, limit: int | None) -> None:
    allocator = core.current.state[Allocator] = Allocator(limit)
    core.current.on_stamp = allocator.note
    patches.on_undo(allocator.close)
    patches.wrap(torch.UntypedStorage, "resize_", _resize)
    bus.subscribe(Step, allocator.on_step)
