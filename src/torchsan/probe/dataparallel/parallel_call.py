"""The record of one call through DataParallel, and the events about it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, Stack
from torchsan.probe.dataparallel.watched_sequences import WatchedSequence
from torchsan.probe.events.faults import Failure
from torchsan.probe.values import tensors_in


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(tuple(self))


class ReplicaWrite(NamedTuple):
    module: nn.Module
    """The replica's own copy."""
    name: str
    value: Any
    site: Site


class SequenceInput(NamedTuple):
    """The shape that a recurrent or attention layer was given, and what it returned."""

    layer: nn.Module
    shape: torch.Size
    output: Any


@dataclass(eq=False)
class Replica:
    device: int
    module: nn.Module
    arguments: Arguments
    output: Any = None
    error: BaseException | None = None
    writes: list[ReplicaWrite] = field(default_factory=list)
    sequence_inputs: list[SequenceInput] = field(default_factory=list)
    watched: list[WatchedSequence] = field(default_factory=list)


@dataclass(eq=False)
class ParallelCall:
    module: nn.Module
    arguments: Arguments
    dim: int
    device_ids: list[int]
    stack: Stack
    step: int
    replicas: list[Replica] = field(default_factory=list)
    output_shapes: list[torch.Size] = field(default_factory=list)

    @property
    def site(self) -> Site | None:
        return self.stack[0] if self.stack else None

    @property
    def batch_size(self) -> int | None:
        return self.rows(self.arguments)

    def rows(self, arguments: Arguments) -> int | None:
        """The first tensor's size along the split."""
        return next((tensor.size(self.dim) for tensor in arguments.tensors() if tensor.dim() > self.dim), None)

    def named_arguments(self) -> Iterator[tuple[str, Any]]:
        """Yield each argument with a name for it: the caller's own, where the call is the user's."""
        args, kwargs = self.arguments
        call = source.call_at(self.site) if self.site else None
        written = call.args if call and len(call.args) == len(args) else []
        for position, value in enumerate(args):
            is_named = written and not isinstance(written[position], ast.Starred)
            yield f"`{ast.unparse(written[position])}`" if is_named else f"argument {position + 1}", value
        yield from ((f"`{name}`", value) for name, value in kwargs.items())


@dataclass
class ReplicasStarting:
    call: ParallelCall


@dataclass
class ReplicasReturned:
    call: ParallelCall


@dataclass(eq=False)
class ParallelFailure(Failure):
    call: ParallelCall

    @property
    def failed_replica(self) -> Replica | None:
        return next((replica for replica in self.call.replicas if replica.error is not None), None)

    @property
    def is_in_gather(self) -> bool:
        return bool(self.call.replicas) and self.failed_replica is None
