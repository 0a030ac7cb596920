"""What `torch.cuda` and `torch.accelerator` stand on. Their Python code runs as it is."""

import sys
import uuid
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from torchsan.compat.dispatcher import C
from torchsan.config.gpu_models import GpuModel
from torchsan.probe.core import of_probe
from torchsan.probe.patches import Patches
from torchsan.virtual.api import memory_api
from torchsan.virtual.machine import memory
from torchsan.virtual.machine.devices import Device, Machine, device_count, exchange_device, initialise, visible_gpus
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.stand_ins import nothing

CUDA_VERSION, CUDNN_VERSION = "12.8", 91002
WITHOUT_EFFECT = [
    "_cuda_ipc_collect",
    "_cuda_sleep",
    "_cuda_clearCublasWorkspaces",
    "_cuda_resetPeakHostMemoryStats",
    "_cuda_resetAccumulatedHostMemoryStats",
    "_cuda_set_sync_debug_mode",
    "_cuda_set_cudnn_benchmark_limit",
    "_cuda_record_memory_history",
    "_cuda_record_memory_history_legacy",
    "_cuda_cudaCachingAllocator_enable",
    "_set_linalg_preferred_backend",
    "_set_blas_preferred_backend",
    "_host_emptyCache",
    "_accelerator_emptyHostCache",
]
ALWAYS_SUCCEED = ("cudaProfilerStart", "cudaProfilerStop", "cudaHostRegister", "cudaHostUnregister")
DEVICE_SETTERS = (
    "_cuda_setDevice _accelerator_setDeviceIndex _accelerator_exchangeDevice _accelerator_maybeExchangeDevice"
)


@dataclass(frozen=True, kw_only=True)
class Properties(GpuModel):
    """One GPU's: those of its model, and those that every model shares."""

    uuid: uuid.UUID
    pci_bus_id: int
    gcnArchName: str
    warp_size: int = 32
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


def _properties(index: int) -> Properties:
    physical, model = visible_gpus()[index], of_probe(Machine).model
    of_model: dict[str, Any] = vars(model) | {"total_memory": of_probe(memory.Allocator).capacity}
    return Properties(**of_model, uuid=uuid.UUID(int=physical), pci_bus_id=physical, gcnArchName=model.name)


def _runtime() -> SimpleNamespace:
    success = SimpleNamespace(success=0)
    return SimpleNamespace(
        cudaMemGetInfo=memory_api.free_and_total,
        cudaError=success,
        **dict.fromkeys(ALWAYS_SUCCEED, lambda *_: 0),
    )


def _replace_in_torch_cuda(patches: Patches, **replacements: Any) -> None:
    """Replace functions in `torch.cuda`, and in its submodules, which import them by name."""
    modules = [module for name, module in sys.modules.items() if name.split(".")[:2] == ["torch", "cuda"]]
    for name, replacement in replacements.items():
        stock = getattr(torch.cuda, name)
        for module in modules:
            if vars(module).get(name) is stock:
                patches.set(module, **{name: replacement})


def install(patches: Patches) -> None:
    machine = of_probe(Machine)
    _replace_in_torch_cuda(
        patches,
        device_count=device_count,
        is_available=lambda: device_count() > 0,
        is_current_stream_capturing=lambda: False,
        _lazy_init=initialise,
        _is_in_bad_fork=lambda: machine.is_bad_fork,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
    )
    # Seeding must neither start CUDA nor wait for its start.
    patches.set(torch.cuda.random, _lazy_call=lambda call, **_: call(), current_device=lambda: state.current)
    patches.add(torch.cuda, _get_device_properties=_properties, _cudart=_runtime())
    patches.set(torch.cuda.nvtx, _nvtx=_Nvtx())
    patches.add(
        C,
        **dict.fromkeys(WITHOUT_EFFECT, nothing),
        **dict.fromkeys(DEVICE_SETTERS.split(), exchange_device),
        **dict.fromkeys(["_cuda_getDevice", "_accelerator_getDeviceIndex"], lambda: state.current),
        **dict.fromkeys(["_accelerator_getAccelerator", "_get_accelerator"], lambda *_: Device("cuda")),
        **dict.fromkeys(["_cuda_get_sync_debug_mode", "_cuda_get_cudnn_benchmark_limit"], lambda: 0),
        _accelerator_isAllocatorInitialized=lambda: machine.visible is not None,
        _cuda_getArchFlags=lambda: f"sm_{machine.model.major}{machine.model.minor}",
        _cuda_canDeviceAccessPeer=lambda one, other: one != other,
    )
    patches.set(torch.version, cuda=torch.version.cuda or CUDA_VERSION)
    patches.set(torch.backends.cuda, is_built=lambda: True)
    if torch.backends.mps.is_built():  # Frameworks ask for Apple's GPU first.
        for module in torch.backends.mps, torch.mps:
            patches.set(module, is_available=lambda: False)
    # RNNs must not hand their weights to a cuDNN that is not there.
    patches.set(
        vars(torch.backends.cudnn)["m"],
        is_available=lambda: True,
        version=lambda: CUDNN_VERSION,
        is_acceptable=lambda _: False,
    )


class _Nvtx:
    """Marks for a profiler that is not attached."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: 0
