"""Count the live tensors on each GPU, and run out of memory: the GPU's if it has a limit, and the host's in good time.

Counting hooks the stamping of a storage, and so costs nothing while it is off. It is on for the first steps, which
set the peak of most programs, and for good once the script asks for a figure or there is a limit.
"""

import gc
import math
import re
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchsan.compat.internals import StorageBase
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, user_stack
from torchsan.probe.core import of_probe
from torchsan.probe.events.faults import Holder, OutOfMemory, refuse
from torchsan.probe.events.loop import Step
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU, Origin
from torchsan.probe.tensors.sizes import in_units
from torchsan.virtual.machine import host_memory
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.unsupported import needs_real_gpu

DEFAULT_CAPACITY = 40 << 30
BLOCK = 512
"""CUDA's allocator rounds each size up to a multiple."""
FIRST_STEPS, FIRST_ALLOCATIONS = 2, 20_000
HOST_RESERVE, HOST_CHECK_EVERY = 256 << 20, 32 << 20
FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint")
HOST_REFUSED = re.compile(r"DefaultCPUAllocator: .* allocate (\d+) bytes")
SHRINK = "rehearse with a smaller model or batch, or give --gpu-memory a size that this machine can hold"


@dataclass
class Figure:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        if amount > 0:
            self.allocated += amount
            self.peak = max(self.peak, self.current)
        else:
            self.freed -= amount


class Account:
    """One GPU's."""

    def __init__(self) -> None:
        self.bytes, self.blocks = Figure(), Figure()
        self.times_exhausted = 0
        self.fraction = 1.0


class Lease(weakref.ref[Any]):
    """A storage's share of its GPU."""

    __slots__ = ("account", "key", "site", "size")
    account: Account
    key: int
    site: Site | None
    size: int


class _Thread(threading.local):
    is_exempt = False


class Ledger:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.capacity = limit or DEFAULT_CAPACITY
        self.accounts: defaultdict[int, Account] = defaultdict(Account)
        self.is_wanted = limit is not None
        self._leases: dict[int, Lease] = {}
        self._hooks: Patches | None = None
        self._allocations = self._since_host_check = 0

    @property
    def is_counting(self) -> bool:
        return self._hooks is not None

    @property
    def has_allocated(self) -> bool:
        return any(account.blocks.allocated for account in self.accounts.values())

    def start(self) -> None:
        self._hooks = Patches()
        self._hooks.set(torch.UntypedStorage, __setattr__=_set_attribute)
        self._hooks.wrap(torch.UntypedStorage, "resize_", _resize)

    def stop(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.undo()

    def account_of(self, index: int) -> Account:
        """With figures that are up to date."""
        self.is_wanted = True
        if self._hooks is None:
            self.start()
            for storage in (value for value in gc.get_objects() if type(value) is torch.UntypedStorage):
                self._enter(storage)
        self._catch_up()
        return self.accounts[index]

    def on_step(self, step: Step) -> None:
        if step.count >= FIRST_STEPS and not self.is_wanted:
            self.stop()

    def note(self, storage: Any) -> None:
        """The storage has been given a device, or a new size."""
        if _thread.is_exempt or (grown := self._enter(storage)) <= 0:
            return
        self._allocations += 1
        if self._allocations > FIRST_ALLOCATIONS and not self.is_wanted:
            self.stop()
        self._check(storage._origin.device, grown, is_counted=True)

    def before(self, index: int, size: int) -> None:
        """For an allocation whose size is known in advance."""
        if not _thread.is_exempt:
            self._check(index, _rounded(size), is_counted=False)

    def _enter(self, storage: Any) -> int:
        """Returns by how much its GPU has filled."""
        origin: Origin = storage._origin
        is_on_gpu = origin.device != CPU and StorageBase.device.__get__(storage).type == "cpu"
        lease = self._leases.get(id(storage))
        if lease is not None and not (is_on_gpu and lease.account is self.accounts[origin.device]):
            self._release(lease)
            lease = None
        if not is_on_gpu:
            return 0
        if lease is None:
            lease = self._leases[id(storage)] = Lease(storage, self._release)
            lease.key, lease.account, lease.size = id(storage), self.accounts[origin.device], 0
            lease.site = next(iter(user_stack()), None) if self.limit and origin.is_derived else origin.site
        return _resize_lease(lease, _rounded(storage.nbytes()))

    def _release(self, lease: Lease) -> None:
        self._leases.pop(lease.key, None)
        _resize_lease(lease, 0)

    def _catch_up(self) -> None:
        """C++ resizes storages unseen."""
        for lease in list(self._leases.values()):
            if (storage := lease()) is not None:
                _resize_lease(lease, _rounded(storage.nbytes()))

    def _check(self, index: int, size: int, *, is_counted: bool) -> None:
        account, more = self.accounts[index], 0 if is_counted else size
        if (self.limit or account.fraction < 1) and not bus.is_muted():
            allowed = int(self.capacity * account.fraction)
            if account.bytes.current + more > allowed:
                gc.collect()  # A script that tries again after the error must not pay for our frames.
                self._catch_up()
                if account.bytes.current + more > allowed:
                    account.bytes.peak = min(account.bytes.peak, allowed)
                    self._exhaust(index, size, account.bytes.current + more - size, allowed)
        self._since_host_check += size
        if self._since_host_check >= HOST_CHECK_EVERY:
            self._since_host_check = 0
            if (left := host_memory.available_memory()) is not None and left - more < HOST_RESERVE:
                self.give_up(index, size)

    def _exhaust(self, index: int, wanted: int, held: int, allowed: int) -> None:
        account = self.accounts[index]
        account.times_exhausted += 1
        sizes, counts = Counter[Site | None](), Counter[Site | None]()
        for lease in list(self._leases.values()):
            if lease.account is account and lease.size:
                sizes[lease.site] += lease.size
                counts[lease.site] += 1
        message = (
            f"CUDA out of memory. Tried to allocate {in_units(wanted)}. GPU {index} has a total capacity of "
            f"{in_units(self.capacity)} of which {in_units(max(self.capacity - held, 0))} is free. Of the allocated "
            f"memory {in_units(held)} is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
        )
        holders = [Holder(site, size, counts[site]) for site, size in sizes.most_common()]
        refuse(OutOfMemory(torch.OutOfMemoryError(message), index, wanted, held, allowed, holders))
        self.limit, account.fraction = None, 1.0  # Under `--keep-going`, once is enough.

    def give_up(self, index: int, size: int) -> None:
        what = f"this machine's own memory is running out, at an allocation of {in_units(size)} on cuda:{index}"
        needs_real_gpu(what, SHRINK)


_thread = _Thread()


def _rounded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _resize_lease(lease: Lease, size: int) -> int:
    grown, appeared = size - lease.size, bool(size) - bool(lease.size)
    lease.size = size
    lease.account.bytes.add(grown)
    lease.account.blocks.add(appeared)
    return grown


def _set_attribute(storage: Any, name: str, value: Any) -> None:
    object.__setattr__(storage, name, value)
    if name == "_origin":
        of_probe(Ledger).note(storage)


def _resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
    """As FSDP frees and regains its weights."""
    result = original(storage, size)
    of_probe(Ledger).note(storage)
    return result


@contextmanager
def exempt() -> Iterator[None]:
    """For the intermediates of what is one fused kernel on CUDA."""
    previous, _thread.is_exempt = _thread.is_exempt, True
    try:
        yield
    finally:
        _thread.is_exempt = previous


def check_factory(call: OperatorCall, origin: Origin) -> None:
    """Once a huge tensor has been filled, it may be too late for the host."""
    elements = math.prod(next(value for value in call.args if isinstance(value, list)))
    if (size := elements * (call.kwargs.get("dtype") or torch.get_default_dtype()).itemsize) >= HOST_CHECK_EVERY:
        of_probe(Ledger).before(origin.device, size)


def refuse_if_host_did(error: Exception, index: int) -> None:
    if refused := HOST_REFUSED.search(str(error)):
        of_probe(Ledger).before(index, int(refused[1]))
        of_probe(Ledger).give_up(index, int(refused[1]))


def install(patches: Patches, limit: int | None) -> None:
    ledger = core.current.state[Ledger] = Ledger(limit)
    ledger.start()
    patches.on_undo(ledger.stop)
    bus.subscribe(Step, ledger.on_step)
