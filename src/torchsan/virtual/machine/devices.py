"""Which GPUs a process sees, and which one a device argument means."""

import functools
import itertools
import operator
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from torchsan.compat.gpus import mark_cuda_initialised
from torchsan.compat.internals import treat_as_builtin
from torchsan.config.gpu_models import GpuModel
from torchsan.probe import core
from torchsan.probe.code.frames import Stack
from torchsan.probe.core import of_probe
from torchsan.probe.events.faults import CudaAfterFork, InvalidOrdinal, refuse
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.stand_ins import stand_in

Device = torch.device
HOST = Device("cpu")
INVALID_ORDINAL = "CUDA error: invalid device ordinal\nGPU device may be out of range, do you have enough GPUs?"
AFTER_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. "
    "To use CUDA with multiprocessing, you must use the 'spawn' start method"
)


@dataclass
class Machine:
    """The virtual GPUs of one probe, and what the process has done with them."""

    name: str = ""
    """Each `torchsan run` has GPUs of its own, even beside another on one host."""
    physical: int = 0
    model: GpuModel = field(default_factory=GpuModel)
    visible: list[int] | None = None
    """Fixed by the first use of a GPU, as CUDA_VISIBLE_DEVICES is read only once."""
    is_bad_fork: bool = False
    default_type_is_cuda: bool = False
    default_device_set: Stack = ()
    streams_made: int = 0
    has_left_gradients: bool = False
    """Some weight has moved, or may have, without its gradient."""
    plain_passes: int = 0
    """Backward passes since the last result whose own backward needs the kernels: see `ops.bare_backward`."""

    def after_fork(self) -> None:
        self.is_bad_fork = self.visible is not None


def install(patches: Patches, machine: Machine) -> None:
    core.current.state[Machine] = machine
    core.current.after_fork.append(machine.after_fork)
    patches.on_undo(vars(state).clear)
    patches.set(torch.cuda, _initialized=False)
    try:
        Device(0)
    except RuntimeError:  # A build without CUDA refuses a bare index.
        patches.set(torch, device=stand_in(Device, make_device))
        treat_as_builtin(torch.device, "aten::device")


def visible_gpus() -> list[int]:
    """List the physical GPU behind each index."""
    machine = of_probe(Machine)
    if machine.visible is not None:
        return machine.visible
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        return list(range(machine.physical))
    valid = itertools.takewhile(lambda n: n.isdecimal() and int(n) < machine.physical, map(str.strip, names.split(",")))
    gpus = list(map(int, valid))
    return gpus if len(set(gpus)) == len(gpus) else []


def device_count() -> int:
    return len(visible_gpus())


def initialise() -> list[int]:
    """Start CUDA, as its first use does. Return the visible GPUs."""
    machine = of_probe(Machine)
    if machine.is_bad_fork:
        refuse(CudaAfterFork(RuntimeError(AFTER_FORK)))
    if machine.visible is None:
        if not visible_gpus():
            refuse(InvalidOrdinal(RuntimeError("No CUDA GPUs are available"), 0, can_go_on=False))
        machine.visible = visible_gpus()
        mark_cuda_initialised()  # Without it, activation checkpointing does not restore the GPU's RNG.
    return machine.visible


def is_index(value: Any) -> bool:
    """Return whether torch takes this for a device's index, as it does NumPy's integers."""
    return (
        not isinstance(value, bool | torch.Tensor)
        and hasattr(type(value), "__index__")
        and not hasattr(value, "__len__")
    )


def make_device(*args: Any, **kwargs: Any) -> Device:
    if len(args) == 1 and not kwargs and is_index(args[0]):
        return Device("cuda", operator.index(args[0]))
    return Device(*args, **kwargs)


def resolve(device: Any) -> int | None:
    """Return the index that a device argument means now, or None for what is not emulated, such as meta."""
    if not isinstance(device, Device):
        if not isinstance(device, str) and not is_index(device):
            return None
        device = make_device(device)
    if device.type == "cuda":
        return usable(state.current if device.index is None else device.index)
    return CPU if device.type == "cpu" else None


def usable(index: int) -> int:
    if index >= len(initialise()):
        refuse(InvalidOrdinal(torch.AcceleratorError(INVALID_ORDINAL), index))
        return state.current
    return index


def exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous, state.current = state.current, usable(index)
    return previous


@functools.cache
def device_at(index: int) -> Device:
    return HOST if index == CPU else Device("cuda", index)
