"""What the virtual GPUs do with streams, memory and operators. Each event is made only if something listens."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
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
class StreamCreated:
    stream: StreamId


@dataclass(slots=True)
class StreamSelected:
    stream: StreamId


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
class EmptyCreated:
    """Python code has asked for memory without values, as by `torch.empty` or `torch.Tensor(3)`."""

    tensor: Tensor


@dataclass(slots=True)
class BeforeWrite:
    """An operator that will be published is about to change its first argument."""

    target: Any


@dataclass(slots=True)
class CollectiveIssued:
    """A backend has been given a collective, which follows the work that is on this stream."""

    name: str
    group: str
    reads: list[Tensor]
    writes: list[Tensor]
    own_share: list[tuple[Tensor, Tensor]]
    """For a gather: this rank's input, and its place in the output."""
    stream: StreamId | None
    is_nccl: bool
    work: object
    """None unless waiting is left to the script: torch's own classes wait where it cannot be seen."""


@dataclass(slots=True)
class CollectiveWaited:
    work: object
    waiter: Waiter


class Effect(Enum):
    """How an operator's results depend on the elements of what it reads."""

    COMPUTES = auto()
    POINTWISE = auto()
    COPIES = auto()
    PICKS = auto()
    """It may use only some elements, as indexing does."""
    PATCHES = auto()
    """It replaces some elements, and keeps the others."""
    SHOWS = auto()
    """It turns values into Python's numbers."""
    EXPORTS = auto()
    """It hands the memory to NumPy or to a file."""


@dataclass(slots=True)
class OperatorRan:
    """An operator has run that touches the `Watchlist`, or that matters for what is on it. Only dense tensors count."""

    name: str
    effect: Effect
    arguments: dict[str, Any]
    reads: list[Tensor]
    writes: list[Tensor]
    """Its new results, and the operands that it changes."""
    created: list[Tensor]
    stream: StreamId | None
    """None on the CPU."""
    is_blocking: bool = False
    """The host has waited for the stream."""
    pinned: Sequence[Tensor] = ()
    """The CPU tensors that the stream itself reads or writes. Any other is the host's to access, at once."""
    has_failed: bool = False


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


@dataclass(slots=True)
class CountResumed:
    """The allocator counts again, and has taken all that is alive for the script's."""
