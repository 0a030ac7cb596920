"""The tape: one training step's calls, kept for a replay. It refers to their results only weakly."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan.compat import torch_2_9
from torchsan.compat.internals import base_of, no_torch_function
from torchsan.compat.modes import dispatch_mode_count
from torchsan.numeric.tape.call_state import Autocast, Randomness
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import Origin, storage_of
from torchsan.probe.tensors.watchlist import EVERYTHING, Watchlist
from torchsan.virtual.machine import memory

MOST_KEPT_BYTES = 32 << 20
SEQUENCES = (tuple, list)


class Value(weakref.ref[Tensor]):
    """A weak reference to a tensor on the tape. It has no fields: CPython can crash if one holds the referent."""

    __slots__ = ()
    is_result = False
    if torch_2_9.IS_INSTALLED:
        __call__ = torch_2_9.dereference


class Result(Value):
    """A `Value` that a call on the tape returned, and not one from outside."""

    __slots__ = ()
    is_result = True


class Scope(NamedTuple):
    """The module in whose `forward` a call is made."""

    module: "weakref.ref[nn.Module]"
    device: int | None
    """The current GPU, in a replica's thread."""


class TapedCall(NamedTuple):
    function: Any
    name: str
    args: Any
    kwargs: dict[str, Any]
    results: Any
    site: Site | None
    scope: Scope | None
    has_grad: bool
    autocast: Autocast
    placement: Origin | None
    """The virtual GPU that a factory or transfer was meant for."""
    randomness: Randomness | None
    library: Site | None


class Tape:
    def __init__(self) -> None:
        self.calls: list[TapedCall] = []
        self.values: dict[int, Value] = {}
        self.kept: dict[int, Tensor] = {}
        """Inputs from outside, kept alive as far as there is room, by the id of their `Value`."""
        self.copies: dict[int, tuple[Any, Tensor | None]] = {}
        """Outside storages that calls wrote to, by id: a weak reference, and the old contents if there was room."""
        self.received: dict[int, list[tuple[str, Tensor]]] = {}
        """The names and results of the collectives within each call, by its position. Backward's come last."""
        self.settings: dict[tuple[int, int, str], object] = {}
        """What modules' attributes were before the script set them, by the count of calls, the module's id and name."""
        self.has_graph = self.is_released = False
        self.too_large: list[Value] = []
        """What it takes from outside, and had no room to keep."""
        self.may_change_gradients = False
        self.effects = 0
        """Counts what a module must not do if it is to run again: write outside, show values or call other ranks."""
        self._outside: list[Value] = []
        self._owners: dict[int, Value] = {}
        self.kept_bytes = 0

    def name(self, argument: Any) -> Any:
        """The argument, with a Value for each tensor."""
        if isinstance(argument, Tensor):
            value = self.values.get(id(argument))
            return value if value is not None and value() is argument else self._add_input(argument)
        if type(argument) in SEQUENCES:
            return type(argument)([self.name(each) for each in argument])
        if isinstance(argument, tuple) and hasattr(argument, "_fields"):  # Such as a PackedSequence.
            return tuple.__new__(type(argument), map(self.name, argument))
        if type(argument) is dict:
            return {key: self.name(each) for key, each in argument.items()}
        return argument

    def name_results(self, result: Any) -> Any:
        """Return a `Result` for each tensor that a call returned, or None if there is no tensor."""
        if isinstance(result, Tensor):
            value = self.values[id(result)] = Result(result)
            return value
        if isinstance(result, SEQUENCES) and result and not isinstance(result[0], int | float):
            return [self.name_results(each) for each in result]
        return [self.name_results(each) for each in result.values()] if isinstance(result, dict) else None

    def outside_owner(self, tensor: Tensor) -> Tensor | None:
        """The tensor from outside the tape whose memory this is, if any."""
        while self._outside:
            value = self._outside.pop()
            if (outside := value()) is not None and (storage := storage_of(outside)) is not None:
                self._owners[id(storage)] = value
        storage = storage_of(tensor)
        owner = self._owners[id(storage)]() if id(storage) in self._owners else None
        return owner if owner is tensor or (owner is not None and storage_of(owner) is storage) else None

    def expect_new_memory(self, value: Value) -> None:
        if not value.is_result:
            self._outside.append(value)

    def copy_before_write(self, owner: Tensor) -> None:
        storage = storage_of(owner)
        if not self.has_written(storage):
            fits = self.kept_bytes + storage.nbytes() <= MOST_KEPT_BYTES and not torch.jit.is_tracing()
            self.kept_bytes += fits * storage.nbytes()
            self.copies[id(storage)] = weakref.ref(storage), copy_of_memory(owner) if fits else None

    def receive(self, collective: str, result: Tensor) -> None:
        if self.kept_bytes + result.nbytes <= MOST_KEPT_BYTES:
            self.kept_bytes += result.nbytes
            self.received.setdefault(len(self.calls), []).append((collective, result))
            facts_of(storage_of(result)).is_received = True

    def has_written(self, storage: Any) -> bool:
        return id(storage) in self.copies and self.copies[id(storage)][0]() is storage

    def tensors_held(self) -> list[Tensor | None]:
        received = (tensor for results in self.received.values() for _, tensor in results)
        return [*self.kept.values(), *(copy for _, copy in self.copies.values()), *received]

    def release_gpu_memory(self) -> None:
        self.is_released, self.received = True, {}
        self.kept = {key: tensor for key, tensor in self.kept.items() if not tensor.is_cuda}
        for key, (storage, copy) in self.copies.items():
            self.copies[key] = storage, None if copy is None or copy.is_cuda else copy

    def _add_input(self, tensor: Tensor) -> Value:
        value = self.values[id(tensor)] = Value(tensor)
        # A parameter lives as long as it matters. A batch may not.
        if type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.requires_grad and tensor.is_leaf):
            size = tensor.numel() * tensor.itemsize
            if isinstance(base_of(tensor), nn.Parameter):  # One of the weights that FSDP1 keeps in a flat one.
                self.kept[id(value)] = tensor.detach().requires_grad_(tensor.requires_grad)
            elif self.kept_bytes + size <= MOST_KEPT_BYTES and (kept := _to_keep(tensor)) is not None:
                self.kept[id(value)] = kept
                self.kept_bytes += size
            else:
                self.too_large.append(value)
        self._outside.append(value)
        return value


class Tapes:
    """The present tape, and the two that can explain what it takes from outside."""

    def __init__(self, first: Tape | None = None) -> None:
        self.current = self.first = first or Tape()
        self.previous: Tape | None = None
        self.obstacle: str | None = None
        """Why taping has ended."""
        self.is_sharded = False
        """FSDP is at work, so a module does not keep the weights that it has computed with."""

    def cut(self) -> None:
        self.current.effects += 1
        self.previous, self.current = self.current, Tape()

    def will_stay_whole(self) -> bool:
        """Whether the present tape's inputs will last: each is kept, or is only read again and again, as a data set."""
        if not self.current.too_large:
            return True
        earlier = self.previous.too_large if self.previous else ()
        lasting = {id(storage_of(tensor)) for value in earlier if (tensor := value()) is not None}
        lasting -= self.current.copies.keys()
        tensors = (value() for value in self.current.too_large)
        return all(tensor is not None and id(storage_of(tensor)) in lasting for tensor in tensors)

    def release_first(self) -> None:
        """Let go of what the script's set-up has on a GPU, once no recent pass can need it."""
        if self.first not in (self.current, self.previous) and not self.first.is_released:
            self.first.release_gpu_memory()

    def leave_count(self) -> None:
        """Swap the inputs that are kept for copies, which a virtual GPU does not count."""
        for tape in self.latest_first():
            tape.kept = {key: copy for key, tensor in tape.kept.items() if (copy := _to_keep(tensor)) is not None}

    def forget(self) -> None:
        self.current = self.first = Tape()
        self.previous = None

    def latest_first(self, then: Sequence[Tape | None] = ()) -> list[Tape]:
        """List the tapes. `then` stands for the present one and the one before, as they were at an earlier time."""
        return list(dict.fromkeys(filter(None, (*(then or (self.current, self.previous)), self.first))))


def _to_keep(tensor: Tensor) -> Tensor | None:
    """Return the tensor without its graph, or a copy if it is a view that would keep a large storage alive."""
    # A late free would add to a virtual GPU's peak, and with streams it hides races.
    is_counted = core.current.on_stamp is not None and tensor.is_cuda
    most = 0 if is_counted or EVERYTHING in core.of_probe(Watchlist) else MOST_KEPT_BYTES
    if (storage := storage_of(tensor)) is None or storage.nbytes() <= most:
        return tensor.detach() if tensor.requires_grad else tensor
    if dispatch_mode_count() or torch.jit.is_tracing():  # They would take the copy for the script's.
        return None
    with bus.muted(), no_torch_function(), memory.exempt():
        copy = tensor.detach().clone()
        facts_of(storage_of(copy)).entry = facts_of(storage).entry
    return copy


def values_in(named: Any) -> Iterator[Value]:
    if isinstance(named, Value):
        yield named
    elif isinstance(named, (*SEQUENCES, dict)):
        for each in named.values() if isinstance(named, dict) else named:
            yield from values_in(each)


def copy_of_memory(tensor: Tensor) -> Tensor:
    """Copy the tensor's whole storage, which views may share."""
    count = storage_of(tensor).nbytes() // tensor.itemsize
    with bus.muted(), memory.exempt() if memory.is_counting() else contextlib.nullcontext():
        return tensor.detach().as_strided((count,), (1,), 0).clone()
