"""Note the lines that seed a generator or use an unseeded one, in case the program differs from itself."""

import functools
import numbers
import random
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchsan.diff.record.recorder import OpRecorder
from torchsan.probe.code.frames import user_caller
from torchsan.probe.patches import Patches
from torchsan.recordings import Phase, Seeding

SEEDERS = ("seed", "setstate", "set_state")
READERS = ("getstate", "get_state")
MOST_LINES = 100


class Seedings:
    def __init__(self, patches: Patches, recorder: OpRecorder) -> None:
        self._patches, self._recorder = patches, recorder
        self._seeded: set[str] = set()
        self.watch(random)
        patches.wrap(random.Random, "__init__", self._create_random)
        for name in "manual_seed", "seed":
            patches.wrap(torch, name, functools.partial(self._seed, "torch", name))

    def watch(self, module: ModuleType) -> None:
        """Wrap the functions of `random` or `numpy.random`, which are methods of a hidden generator."""
        hidden = type(module.random.__self__)
        for name in module.__all__:
            if name in SEEDERS or name == "default_rng":
                self._patches.wrap(module, name, functools.partial(self._seed, module.__name__, name))
            elif name not in READERS and isinstance(getattr(getattr(module, name), "__self__", None), hidden):
                self._patches.wrap(module, name, functools.partial(self._draw, module.__name__, name))

    def _seed(self, module: str, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            if name in SEEDERS:
                self._seeded.add(module)
            self._note(f"{module}.{name}", _seed_in(args, kwargs))
        return original(*args, **kwargs)

    def _draw(self, module: str, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and module not in self._seeded:
            self._note(f"{module}.{name}", None)
        return original(*args, **kwargs)

    def _create_random(self, original: Callable[..., None], generator: Any, /, *args: Any, **kwargs: Any) -> None:
        self._note("random.Random", _seed_in(args, kwargs))
        original(generator, *args, **kwargs)

    def _note(self, name: str, seed: int | None) -> None:
        if site := user_caller():
            journal = self._recorder.journal
            place, noted = journal.place(name, Phase.DATA, site), journal.summary.seedings
            if len(noted) < MOST_LINES and all(moment.place != place for moment, _ in noted):
                noted.append(Seeding(journal.moment(self._recorder.where.step, place), seed))


def _seed_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """Return a number that stands for the seed among the arguments, or None if there is none."""
    seed = next(iter((*args, *kwargs.values())), None)
    if isinstance(seed, numbers.Real | str | bytes):
        return zlib.crc32(repr(seed).encode())
    return None if seed is None else 0
