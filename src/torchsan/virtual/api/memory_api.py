"""What `torch.cuda.memory` and `torch.accelerator.memory` stand on."""

from dataclasses import asdict
from typing import Any

from torchsan.compat.dispatcher import C
from torchsan.probe.core import of_probe
from torchsan.probe.patches import Patches
from torchsan.virtual.machine import memory
from torchsan.virtual.machine.devices import usable
from torchsan.virtual.machine.ledger import Account, Figure, Ledger

IN_BYTES = ("allocated_bytes", "active_bytes", "requested_bytes")
IN_BLOCKS = ("allocation", "segment", "active")
NEVER = ("inactive_split", "inactive_split_bytes")


def _account(index: int) -> Account:
    return of_probe(memory.Allocator).account_of(usable(index))


def _statistics(index: int) -> dict[str, Any]:
    account, zero = _account(index), Figure()
    figures = dict.fromkeys(IN_BYTES, account.bytes) | dict.fromkeys(IN_BLOCKS, account.blocks)
    figures["reserved_bytes"] = account.reserved
    return {
        **{
            name: {"all": asdict(figure), "large_pool": asdict(figure), "small_pool": asdict(zero)}
            for name, figure in (figures | dict.fromkeys(NEVER, zero)).items()
        },
        **{name: asdict(zero) for name in ("oversize_allocations", "oversize_segments")},
        **dict.fromkeys(["num_alloc_retries", "max_split_size", "num_device_alloc", "num_device_free"], 0),
        "num_ooms": account.times_exhausted,
    }


def free_and_total(index: int) -> tuple[int, int]:
    total = of_probe(memory.Allocator).capacity
    return max(total - _account(index).bytes.current, 0), total


def _reset_peaks(index: int) -> None:
    account = _account(index)
    for figure in account.bytes, account.reserved, account.blocks:
        figure.peak = figure.current


def _reset_totals(index: int) -> None:
    account = _account(index)
    for figure in account.bytes, account.reserved, account.blocks:
        figure.allocated = figure.freed = 0


def _empty_cache() -> None:
    for account in list(of_probe(Ledger).accounts.values()):
        account.empty_cache()


def _set_fraction(fraction: float, index: int) -> None:
    _account(index).fraction = fraction


def install(patches: Patches) -> None:
    patches.add(
        C,
        **dict.fromkeys(["_cuda_memoryStats", "_accelerator_getDeviceStats"], _statistics),
        **dict.fromkeys(["_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"], _reset_peaks),
        **dict.fromkeys(["_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"], _reset_totals),
        **dict.fromkeys(["_cuda_emptyCache", "_accelerator_emptyCache"], _empty_cache),
        _accelerator_getMemoryInfo=free_and_total,
        _cuda_setMemoryFraction=_set_fraction,
        _cuda_getMemoryFraction=lambda index: of_probe(Ledger).accounts[index].fraction,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_hostMemoryStats=dict,
        _cuda_memorySnapshot=lambda *_: {"segments": [], "device_traces": []},
    )
