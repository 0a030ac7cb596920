"""On real GPUs nothing watches each operator, so a refusal is pieced together from CUDA's error and its traceback."""

import torch

from torchsan.probe.faults import CudaAfterFork, Failure, Fault, MixedDevices, NeedsCpu, NumpyOfGpu
from torchsan.probe.patches import Patches

MIXED = (
    "Expected all tensors to be on the same device",
    "and weight type (torch.",
    "indices should be either on cpu or on the same device",
    "tensors are not at the same device",
    "expected self and mask to be on the same device",
)


def install(patches: Patches) -> None:
    """For a process without virtual GPUs."""


def recognise(failure: Failure) -> Fault:
    error, text, scene = failure.error, str(failure.error), failure.scene
    tensors = [tensor for tensor in scene.tensors() if tensor.dim() or tensor.is_cuda]
    on_gpu = [tensor for tensor in tensors if tensor.is_cuda]
    if any(part in text for part in MIXED) and len({tensor.device for tensor in tensors}) > 1:
        return MixedDevices(error, "an operation", tensors, scene=scene, can_go_on=False)
    if "device type tensor to numpy" in text and on_gpu:
        return NumpyOfGpu(error, on_gpu[0], scene=scene, can_go_on=False)
    lengths = [tensor for tensor in on_gpu if tensor.dim() == 1 and tensor.dtype == torch.int64]
    if "'lengths' argument should be a 1D CPU" in text and lengths:
        return NeedsCpu(error, "the lengths of a packed sequence", lengths[0], scene=scene, can_go_on=False)
    if "Cannot re-initialize CUDA in forked subprocess" in text:
        return CudaAfterFork(error, scene=scene, can_go_on=False)
    return failure
