"""Make the code before, inside, between and after watched blocks behave as one program."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from torchsan.compat.queued_seeds import queued_seeds
from torchsan.probe.loop.modules import Assignments

Bindings = Mapping[tuple[str, str], object]
"""Functions and classes, by their module and name."""


class Carried:
    """What one block hands on to the next. Each has a probe of its own, so this cannot be the probe's."""

    def __init__(self) -> None:
        self.assignments = Assignments()
        self.gpu_streams: dict[int, torch.Tensor] = {}
        self.seeds_applied: list[Callable[[], object]] = []


carried = Carried()


def torch_bindings() -> Bindings:
    return {
        (module, name): value
        for module, names in _namespaces()
        if _package(module) == "torch"
        for name, value in list(names.items())
        if callable(value)
    }


@contextlib.contextmanager
def imported_names_follow(before: Bindings) -> Iterator[None]:
    """Rebind names such as `from torch import zeros`: to the patched function in the block, and back after."""
    now = torch_bindings()
    swaps = [(key[1], value, now[key]) for key, value in before.items() if now.get(key, value) is not value]
    _rebind({(name, id(old)): new for name, old, new in swaps}, spare=("torch", "torchsan"))
    try:
        yield
    finally:
        _rebind({(name, id(new)): old for name, old, new in swaps}, spare=("torchsan",))


@contextlib.contextmanager
def gpu_streams_continue() -> Iterator[None]:
    """Continue the GPUs' random numbers from the last block, unless a seed has been set since."""
    generators = dict(enumerate(torch.cuda.default_generators))
    for index in generators.keys() & carried.gpu_streams.keys():
        generators[index].set_state(carried.gpu_streams[index])
    for seed in queued_seeds():
        if seed not in carried.seeds_applied:
            seed()
    carried.seeds_applied[:] = queued_seeds()
    try:
        yield
    finally:
        carried.gpu_streams.update({index: generator.get_state() for index, generator in generators.items()})


def _rebind(replacements: Mapping[tuple[str, int], object], spare: tuple[str, ...]) -> None:
    wanted = {name for name, _ in replacements}
    for module, names in _namespaces():
        for name in wanted & names.keys() if _package(module) not in spare else ():
            names[name] = replacements.get((name, id(names[name])), names[name])


def _namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each module's name and globals, without waking a module that loads lazily."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            yield name, object.__getattribute__(module, "__dict__")


def _package(module: str) -> str:
    return module.partition(".")[0]
