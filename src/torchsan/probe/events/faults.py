"""Errors, as events. A refusal is one that CUDA would raise; a failure is one that torch has raised."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, Stack
from torchsan.probe.code.scene import Scene

DEVICE_ASSERT = "CUDA error: device-side assert triggered"
LOST_GPU = re.compile(
    r"CUDA error: (device-side assert|an illegal (memory access|instruction)|misaligned address"
    r"|unspecified launch failure|uncorrectable|the launch timed out|hardware stack error)"
)


@dataclass(eq=False)
class Fault:
    error: BaseException
    scene: Scene = field(default_factory=Scene.here, kw_only=True)
    can_go_on: bool = field(default=True, kw_only=True)
    is_forgiven: bool = field(default=False, kw_only=True)
    """Set by a listener, under `--keep-going`, if the publisher can go on."""

    @property
    def is_beyond_recovery(self) -> bool:
        """Whether the error counts even if it is caught: after a device-side assert every CUDA call fails."""
        return DEVICE_ASSERT in str(self.error)


def is_gpu_lost(error: BaseException) -> bool:
    """Whether every later call into CUDA fails with this error too. Kernels run ahead, so it surfaces anywhere."""
    return isinstance(error, RuntimeError) and LOST_GPU.search(str(error)) is not None


def refuse(fault: Fault) -> None:
    """Raise the fault's error. Returns only if the run is to go on past it."""
    if not report_fault(fault):
        raise fault.error


def report_fault(fault: Fault) -> bool:
    """Publish the fault. Return whether `--keep-going` goes past it."""
    bus.publish(fault)
    core.current.episode.forgiven += fault.is_forgiven
    return fault.is_forgiven


@dataclass(eq=False)
class MixedDevices(Fault):
    operation: str
    operands: list[torch.Tensor]
    """The operands that had to be on one device."""


@dataclass(eq=False)
class NeedsCpu(Fault):
    what: str
    tensor: torch.Tensor
    is_pinning: bool = False


@dataclass(eq=False)
class NumpyOfGpu(Fault):
    tensor: torch.Tensor


@dataclass(eq=False)
class WrongGenerator(Fault):
    expected: str
    found: str
    created: Stack
    """Where the generator was created. Empty if a library made it."""
    default_device_set: Stack


@dataclass(eq=False)
class InvalidOrdinal(Fault):
    index: int


@dataclass(eq=False)
class CudaAfterFork(Fault):
    inherited: torch.Tensor | None = None


@dataclass(eq=False)
class MisplacedGradient(Fault):
    gradient: torch.Tensor
    expected: torch.device


@dataclass(eq=False)
class CpuInNccl(Fault):
    operation: str
    tensor: torch.Tensor


@dataclass(eq=False)
class SharedGpu(Fault):
    tensor: torch.Tensor
    ranks: tuple[int, int]


@dataclass(eq=False)
class RefusedByNccl(Fault):
    trait: Literal["strided", "sparse", "int16", "bitwise", "any source"]
    tensor: torch.Tensor | None = None


class Holder(NamedTuple):
    site: Site | None
    size: int
    tensors: int


@dataclass(eq=False)
class OutOfMemory(Fault):
    index: int
    wanted: int
    held: int
    limit: int
    holders: list[Holder]
    """The lines that allocated what is held, the largest first."""


@dataclass(eq=False)
class NoAttentionBackend(Fault):
    reasons: list[str]
    """Why each backend that is switched on cannot take the call."""


@dataclass(eq=False)
class MissingKernel(Fault):
    operation: str
    dtype: torch.dtype | str | None
    """None if CUDA lacks the operation altogether."""
    limit: str = ""


@dataclass(eq=False)
class BannedInAutocast(Fault):
    operation: str


@dataclass(eq=False)
class DeviceAssert(Fault):
    operation: str
    role: str
    """What the operand's elements are to the operation: "index", "label", "probability" and so on."""
    tensor: torch.Tensor
    position: tuple[int, ...]
    """The index of the first element that is out of range."""
    count: int
    least: float
    most: float

    @property
    def value(self) -> float:
        return self.tensor[self.position].item()


@dataclass(eq=False)
class AnonymousAssert(Fault):
    """A device-side assert on a real GPU, which names neither the operation nor the value."""


@dataclass(eq=False)
class Nondeterministic(Fault):
    operation: str
    forward: Stack
    """For a backward kernel, where its forward ran, if that is known."""


@dataclass(eq=False)
class RnnBackwardInEval(Fault):
    forward: Stack
    set_to_eval: Stack


@dataclass(eq=False)
class RnnDoubleBackward(Fault):
    forward: Stack


@dataclass(eq=False)
class StridedRnnState(Fault):
    state: torch.Tensor | None


@dataclass(eq=False)
class Failure(Fault):
    """An error from torch or the script, with nothing known about it but its traceback."""

    @classmethod
    def of(cls, error: BaseException, *details: Any, can_go_on: bool = True) -> "Failure":
        return cls(error, *details, scene=Scene.of(error), can_go_on=can_go_on)


@dataclass(eq=False)
class ParametersRejected(Failure):
    parameters: list[torch.Tensor]


@dataclass(eq=False)
class StateRejected(Failure):
    module: torch.nn.Module
    keys: list[str]
