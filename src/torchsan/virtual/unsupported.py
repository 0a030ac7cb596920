"""End the run as `unsupported` at what only a real GPU can do: it is neither clean nor the script's fault."""

import functools
import os
import re
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from torchsan.probe import bus
from torchsan.probe.code.frames import Owner, caller, outward, owner_of
from torchsan.probe.events.faults import Failure
from torchsan.probe.events.program import CompileSkipped, Unsupported
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in

GO_AROUND = "switch this part off for the rehearsal, or run on real GPUs by leaving out --gpus"
NO_CPU_KERNEL = re.compile(r"Could not run '([\w:.]+)' with arguments from the '\w*CPU' backend")
CPU_ALONE_REFUSES = re.compile("on CPU does not support|is not supported on CPU")
SIGNS_OF_REAL_CUDA = re.compile(
    "|".join(
        [
            r"not compiled with CUDA|compiled without CUDA|not linked with support for cuda|without ATen_cuda",
            r"no NVIDIA driver|driver version is insufficient|NVML|libcuda\w*\.so|CUDA_HOME|active drivers",
            r"instantiate dummy base class|'torch\._C' has no attribute '_(cuda|nccl|cudnn)|ProcessGroupNCCL",
            r"Cannot access accelerator device|with arguments from the 'CUDA' backend",
            # An extension sees that the memory is the host's.
            r"must be (a CUDA tensor|on CUDA)|Expected [\w.]+(\.device\(\))?\.is_cuda\(\) to be true",
            r"No module named 'flash_attn(\.|_2_cuda)|from 'flash_attn",  # What its stand-in lacks.
            NO_CPU_KERNEL.pattern,
        ]
    )
)
GPU_ONLY_PACKAGES = ("triton", "cupy", "pycuda", "pynvml")
GPU_ONLY_FUNCTIONS = {
    "CUDA graphs": ["CUDAGraph", "graph", "graph_pool_handle", "make_graphed_callables"],
    "the GPU's sensors": [
        "utilization",
        "memory_usage",
        "temperature",
        "power_draw",
        "clock_rate",
        "device_memory_used",
    ],
}


class NeedsRealGpu(RuntimeError):
    pass


def needs_real_gpu(what: str, fix: str = GO_AROUND) -> NoReturn:
    """Report and raise. A script that catches the error takes another path than on real GPUs, so it counts."""
    bus.publish(Unsupported(what, fix))
    raise NeedsRealGpu(f"torchsan: {what}")


def refuse_if_kernel_is_cuda_only(error: Exception) -> None:
    if missing := NO_CPU_KERNEL.search(str(error)):
        needs_real_gpu(f"`{missing[1]}` has no CPU kernel for virtual GPUs to run")
    if CPU_ALONE_REFUSES.search(str(error)):
        needs_real_gpu(f"the CPU's kernel cannot stand in for CUDA's here ({error})")


def report_if_needs_real_gpu(failure: Failure) -> bool:
    """Report a fatal error as `unsupported` if it comes from code that went past the emulation."""
    text = str(failure.error)
    if NeedsRealGpu.__name__ in f"{type(failure.error).__name__} {text}":
        return True
    if any(_is_importing_torch(frame) for frame, _ in failure.scene.frames):
        what = f"a part of torch {torch.__version__} cannot be imported on virtual GPUs ({text[:120]})"
        bus.publish(Unsupported(what, "please report this", failure.scene))
        return True
    folders = {folder for _, site in failure.scene.frames[:1] for folder in site.file.split(os.sep)}
    if not SIGNS_OF_REAL_CUDA.search(text) and folders.isdisjoint(GPU_ONLY_PACKAGES):
        return False
    reason = next(iter(text.strip().splitlines()), type(failure.error).__name__)[:120]
    is_compiling_triton = "triton" in folders and os.environ.get("TRITON_INTERPRET") != "1"
    fix = f"set TRITON_INTERPRET=1, or {GO_AROUND}" if is_compiling_triton else GO_AROUND
    bus.publish(Unsupported(f"virtual GPUs cannot run this ({reason})", fix, failure.scene))
    return True


def _is_importing_torch(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and str(frame.f_globals.get("__name__")).startswith("torch.")


def _unavailable(what: str, original: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    needs_real_gpu(f"virtual GPUs cannot emulate {what}")


def _export(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
        needs_real_gpu("virtual GPUs cannot export a model from a GPU", "export a copy on the CPU")
    return original(*args, **kwargs)


def _is_importing_library() -> bool:
    """Return whether a library is being imported. It may compile functions that it never calls."""
    for frame in outward(caller()):
        if frame.f_code.co_name == "<module>":
            return frame.f_globals.get("__name__") != "__main__" and owner_of(frame.f_code.co_filename) != Owner.USER
    return False


def _compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run compiled code eagerly: the compiler would need a real device for its fake tensors."""
    torch.compiler.set_stance("force_eager")
    if not kwargs.get("disable") and not _is_importing_library():
        bus.publish(CompileSkipped())
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    for what, names in GPU_ONLY_FUNCTIONS.items():
        for name in names:
            target = getattr(torch.cuda, name)
            owner, attribute = (target, "__new__") if isinstance(target, type) else (torch.cuda, name)
            patches.wrap(owner, attribute, functools.partial(_unavailable, what))
    # Its fake CUDA tensors would abort the process, for want of a driver.
    patches.wrap(torch.export, "export", _export)
    patches.wrap(torch, "compile", _compile)
