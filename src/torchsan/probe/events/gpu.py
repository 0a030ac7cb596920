"""What the virtual GPUs do with streams, memory and operators. Each event is made only if something listens."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torchsan.probe.code.frames import Site


class StreamId(NamedTuple):
    gpu: int
    number: int
    """0 for the default stream."""


Waiter = StreamId | None
"""None for the host."""


@dataclass(slots=True)
class EventRecorded:
    event: object
    stream: StreamId


@dataclass(slots=True)
class EventWaited:
    event: object
    waiter: Waiter


@dataclass(slots=True)
class StreamWaited:
    stream: StreamId
    waiter: Waiter


@dataclass(slots=True)
class DeviceWaited:
    """The host has waited for all the streams of a GPU."""

    gpu: int


@dataclass(slots=True)
class StreamRecorded:
    """`record_stream` has kept a tensor's memory from reuse until the stream is done with it."""

    tensor: Tensor
    stream: StreamId


@dataclass(slots=True)
class Copied:
    """`to`, `cuda` or `cpu` has copied a tensor to another device. A blocking copy waits for its stream."""

    source: Tensor
    result: Tensor
    stream: StreamId
    is_blocking: bool


@dataclass(slots=True)
class CollectiveIssued:
    """NCCL has been given a collective, which follows the work that is on this stream."""

    work: object
    tensors: list[Tensor]
    stream: StreamId
    is_async: bool


@dataclass(slots=True)
class CollectiveWaited:
    work: object
    waiter: StreamId


@dataclass(slots=True)
class OperatorRan:
    """An operator has computed. An operand that is changed in place is among both its reads and its writes."""

    name: str
    arguments: dict[str, Any]
    reads: list[Tensor]
    writes: list[Tensor]
    created: list[Tensor]
    stream: StreamId | None
    """None on the CPU."""


@dataclass(slots=True)
class Allocated:
    """A storage has taken memory on a GPU. A storage that is resized is released, and then allocated again."""

    block: int
    """Identifies the memory until it is released."""
    gpu: int
    size: int
    site: Site | None


@dataclass(slots=True)
class Released:
    block: int
    gpu: int
    size: int
