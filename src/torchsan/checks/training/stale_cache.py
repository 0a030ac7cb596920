"""A model reads each argument anew, unless it is the same as the one whose results it has kept."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training.marks import Marks, computes
from torchsan.checks.training.opening import Review, early, is_readable, measuring, read_later, sees_calls
from torchsan.findings import Finding
from torchsan.findings.rules.training import IGNORES_INPUT
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.loop import ModelCall, ModelReturned, Traced
from torchsan.probe.values import by_blocks, tensors_given


@dataclass(eq=False)
class Argument:
    """One of a model's tensor arguments, as its first call had it."""

    model: str
    name: str | None
    digest: tuple[Any, ...] = ()
    read: Stack = ()
    reused: Stack = ()
    """A line of the latest call that used what the first call made of it."""
    is_read_again: bool = False
    ignored: int = 0
    """The later calls that had other values, and used those of the first."""


class StaleCache:
    def __init__(self) -> None:
        self._arguments: dict[tuple[int, type], list[Argument]] = {}
        self._made_from = Marks[Argument]()
        self._given: dict[int, Argument] = {}
        self._is_first = False

    @on(ModelCall)
    @early
    def begin(self, call: ModelCall) -> None:
        tensors, model = tensors_given((*call.args, *call.kwargs.values())), call.module
        self._given = {}
        if len(tensors) < 2 or not (torch.is_grad_enabled() and all(map(is_readable, tensors))):
            return
        self._is_first = (key := (id(model), type(model))) not in self._arguments
        if self._is_first:
            scene = Scene.here()
            self._arguments[key] = [Argument(type(model).__name__, scene.name_of(each)) for each in tensors]
        if len(tensors) == len(self._arguments[key]):
            self._given = dict(zip(map(id, tensors), self._arguments[key], strict=True))
            for each in self._given.values():
                each.reused = ()

    @on(Traced)
    @early
    def follow(self, call: Traced) -> None:
        if not self._given or not computes(call):
            return
        given = [self._given[id(each)] for each in call.operands if id(each) in self._given]
        kept = self._made_from.of(call.operands)
        if self._is_first:
            for each in given:
                each.read = each.read or user_stack()
            if not getattr(call.result, "requires_grad", False):
                self._made_from.put(call.result, kept.union(given))
            return
        for each in given:
            each.is_read_again = True
        for each in kept:
            each.reused = each.reused or user_stack()

    @on(ModelReturned)
    @early
    def end(self, returned: ModelReturned) -> None:
        given, self._given = self._given, {}
        for tensor in tensors_given((*returned.call.args, *returned.call.kwargs.values())) if sees_calls() else ():
            argument = given.get(id(tensor))
            if argument and argument.read and not argument.is_read_again and (self._is_first or argument.reused):
                _compare_later(argument, tensor)

    @on(Review)
    def stale(self, _: Review) -> Finding | None:
        arguments = (each for listed in self._arguments.values() for each in listed if each.reused)
        if (found := next((each for each in arguments if each.ignored >= 2 and not each.is_read_again), None)) is None:
            return None
        running = {site.code for site in found.reused}
        skipped = tuple(site for site in found.read if site.code in running)
        return Finding(
            IGNORES_INPUT,
            f"`{found.model}` ignores {f'`{found.name}`' if found.name else 'an argument'} after its first call: "
            "it gets other values, and goes on with what it has kept of the first",
            cause=label_at(skipped, "reads it only in the first call"),
            symptom=label_at(found.reused, "uses what was kept"),
            fix="switch the cache off, or clear it when the argument changes",
        )


def _compare_later(argument: Argument, tensor: Tensor) -> None:
    def compare(total: float) -> None:
        argument.digest = argument.digest or (shape, total)
        argument.ignored += argument.digest != (shape, total)

    shape = tensor.shape
    with measuring():
        read_later(compare, by_blocks(lambda part: (part.abs() if part.is_complex() else part).sum(), tensor).sum())
