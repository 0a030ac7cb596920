"""Piece a refusal together from CUDA's error and its traceback, since nothing watches each operator on real GPUs.

Only the few operators with known defects get a kernel of ours.
"""

import functools
import re
from typing import Any

import torch

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import BACKEND_SELECT, KeySet, Operator, Registrations
from torchsan.probe import core
from torchsan.probe.cuda import defects, rnn_modes
from torchsan.probe.events import faults
from torchsan.probe.events.faults import Failure, Fault
from torchsan.probe.guard import contained
from torchsan.probe.patches import Patches

BELOW = dispatcher.keys_below(BACKEND_SELECT)
OVERLOADS = {"arange": "arange.start_out"} | {name: f"{name}.out" for name in ("range", "linspace", "logspace")}
"""The overload to watch. A factory's others use our key to choose their backend, and all end in this one."""
MIXED = (
    "Expected all tensors to be on the same device",
    "and weight type (torch.",
    "indices should be either on cpu or on the same device",
    "tensors are not at the same device",
    "expected self and mask to be on the same device",
)
NO_KERNEL = re.compile(r"\"(\w+_(?:cuda|frame)\w*|dot)\" not implemented for '(\w+)'")
NOT_DETERMINISTIC = re.compile(r"(\w+)[\w ]* does not have a deterministic implementation")


def install(patches: Patches) -> None:
    """Watch for known defects in a process without virtual GPUs."""
    # To ask whether there is a GPU would start CUDA, and so break a later fork.
    if torch.version.cuda is None or core.current.options.virtual_gpus:
        return
    registrations = Registrations()
    patches.on_undo(registrations.close)
    for name in {defect.operator for defect in defects.DEFECTS}:
        if known := defects.defects_of(name):
            operator = Operator(f"aten::{OVERLOADS.get(name, name)}")
            registrations.add(operator.name, BACKEND_SELECT, functools.partial(_kernel, operator, known))


def _kernel(operator: Operator, known: list[defects.Defect], keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    _look_for_defects(operator, known, args, kwargs)
    return operator.redispatch(keys & BELOW, *args, **kwargs)


@contained
def _look_for_defects(operator: Operator, known: list[defects.Defect], args: Any, kwargs: Any) -> None:
    if kwargs.get("out", args[0]).is_cuda:
        defects.look_for(known, operator.bound(args, kwargs))


def recognise(failure: Failure) -> Fault:
    fault = _about_devices(failure) or _about_kernels(failure) or failure
    fault.scene, fault.can_go_on = failure.scene, False
    return fault


def _about_devices(failure: Failure) -> Fault | None:
    error, text = failure.error, str(failure.error)
    tensors = [tensor for tensor in failure.scene.tensors() if tensor.dim() or tensor.is_cuda]
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    if any(part in text for part in MIXED) and len({tensor.device for tensor in tensors}) > 1:
        return faults.MixedDevices(error, "an operation", tensors)
    if "device type tensor to numpy" in text and on_gpu:
        return faults.NumpyOfGpu(error, on_gpu[0])
    lengths = [tensor for tensor in on_gpu if tensor.dim() == 1 and tensor.dtype == torch.int64]
    if "'lengths' argument should be a 1D CPU" in text and lengths:
        return faults.NeedsCpu(error, "the lengths of a packed sequence", lengths[0])
    if "Cannot re-initialize CUDA in forked subprocess" in text:
        return faults.CudaAfterFork(error)
    return None


def _about_kernels(failure: Failure) -> Fault | None:
    error, text = failure.error, str(failure.error)
    if faults.DEVICE_ASSERT in text:
        return faults.AnonymousAssert(error)
    if missing := NO_KERNEL.search(text):
        return faults.MissingKernel(error, missing[1], missing[2])
    if "are unsafe to autocast" in text:
        return faults.BannedInAutocast(error, "binary_cross_entropy")
    if (kernel := NOT_DETERMINISTIC.search(text)) and torch.cuda.is_initialized():
        return faults.Nondeterministic(error, kernel[1], ())
    if "cudnn RNN backward can only be called in training mode" in text:
        return faults.RnnBackwardInEval(error, (), rnn_modes.latest_eval())
    if "Double backwards is not supported for CuDNN RNNs" in text:
        return faults.RnnDoubleBackward(error, ())
    if re.search("rnn: [hc]x is not contiguous", text):
        strided = (tensor for tensor in failure.scene.tensors() if tensor.dim() == 3 and not tensor.is_contiguous())
        return faults.StridedRnnState(error, next(strided, None))
    return None
