"""What a call's result depends on, besides its arguments: random streams and autocast."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

AUTOCAST_DEVICES = ("cpu", "cuda")
Autocast = tuple[tuple[str, torch.dtype], ...]


class Randomness(NamedTuple):
    cpu: torch.Tensor
    gpus: list[tuple[Any, int, int]]
    """Each generator, with its seed and offset. Reading them does not wait for the GPU."""

    def restore(self) -> None:
        torch.default_generator.set_state(self.cpu)
        for generator, seed, offset in self.gpus:
            generator.manual_seed(seed).set_offset(offset)


def randomness() -> Randomness:
    generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # It is not, in a forked child.
    gpus = [(each, each.initial_seed(), each.get_offset()) for each in generators]
    return Randomness(torch.default_generator.get_state(), gpus)


def autocast() -> Autocast:
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind))


@contextlib.contextmanager
def under(settings: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in AUTOCAST_DEVICES:
            if (dtype := dict(settings).get(kind)) or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
        yield
