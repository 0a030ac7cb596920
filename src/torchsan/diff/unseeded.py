"""Note the lines that use an unseeded generator of `random` or NumPy, in case the program differs from itself."""

import functools
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torchsan.diff.recorder import Recorder
from torchsan.probe.frames import user_caller
from torchsan.probe.patches import Patches
from torchsan.recordings import Phase

SEEDERS = ("seed", "setstate", "set_state")
READERS = ("getstate", "get_state")
MOST_LINES = 100


class Unseeded:
    def __init__(self, patches: Patches, recorder: Recorder) -> None:
        self._patches, self._recorder = patches, recorder
        self._seeded: set[str] = set()
        self.watch(random)
        patches.wrap(random.Random, "__init__", self._create_for_self)

    def watch(self, module: ModuleType) -> None:
        """The functions of both modules are methods of a hidden generator."""
        hidden = type(module.random.__self__)
        for name in module.__all__:
            if isinstance(getattr(getattr(module, name), "__self__", None), hidden) or name in SEEDERS:
                around = self._seed if name in SEEDERS else self._draw
                if name not in READERS:
                    self._patches.wrap(module, name, functools.partial(around, module.__name__, name))
        if hasattr(module, "default_rng"):
            self._patches.wrap(module, "default_rng", self._create)

    def _seed(self, module: str, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _has_seed(args, kwargs):
            self._seeded.add(module)
        else:
            self._seeded.discard(module)
        return original(*args, **kwargs)

    def _draw(self, module: str, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if module not in self._seeded:
            self._note(f"{module}.{name}")
        return original(*args, **kwargs)

    def _create(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _has_seed(args, kwargs):
            self._note("numpy.random.default_rng")
        return original(*args, **kwargs)

    def _create_for_self(self, original: Callable[..., None], generator: Any, /, *args: Any, **kwargs: Any) -> None:
        if not _has_seed(args, kwargs):
            self._note("random.Random")
        original(generator, *args, **kwargs)

    def _note(self, name: str) -> None:
        if torch.compiler.is_compiling() or (site := user_caller()) is None:
            return
        journal = self._recorder.journal
        place, noted = journal.place(name, Phase.DATA, site), journal.summary.unseeded
        if len(noted) < MOST_LINES and all(moment.place != place for moment in noted):
            noted.append(journal.moment(self._recorder.where.step, place))


def _has_seed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return next(iter((*args, *kwargs.values())), None) is not None
