"""Where the training loop stands, and the schedule that says which steps are sampled."""

import threading
import weakref
from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import nn
from torch.compiler import is_compiling

from torchsan.probe import core
from torchsan.probe.core import When

FIRST_STEPS, THEN_EVERY = 3, 1024
MOST_SHAPES = 4
"""Inputs of ever new lengths must not keep every step sampled."""


class Phase(Enum):
    DATA = auto()
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()


class _Thread(threading.local):
    is_in_model = False
    is_in_users_call = False
    is_loading = False


thread = _Thread()


class Progress:
    """One episode's phase and model, and its schedule of sampled steps."""

    def __init__(self) -> None:
        self.phase = Phase.DATA
        self.backward_passes = 0
        self.passes_in_step = 0
        self.has_captured = False
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._age = 0
        """Steps since the program last changed."""
        self._shapes_seen: dict[object, set[object]] = {}

    @property
    def model(self) -> nn.Module | None:
        """The latest module with parameters that was called with gradients enabled."""
        return self._model()

    @model.setter
    def model(self, module: nn.Module) -> None:
        self._model = weakref.ref(module)

    def end_step(self) -> None:
        self.phase, self.passes_in_step = Phase.DATA, 0
        self._set_age(self._age + 1)

    def note(self, kind: object, shapes: object) -> None:
        """Start the schedule again if this kind of call is new, or its shapes are."""
        seen = self._shapes_seen.setdefault(kind, set())
        if shapes not in seen and len(seen) < MOST_SHAPES:
            seen.add(shapes)
            self.restart()

    def restart(self) -> None:
        self._set_age(0)

    def _set_age(self, age: int) -> None:
        self._age, episode = age, core.current.episode
        is_sampled = age & (age - 1) == 0 or age % THEN_EVERY == 0
        pace = When.FIRST if age < FIRST_STEPS else When.SAMPLED if is_sampled else When.ALWAYS
        if pace is not episode.pace:
            episode.pace, episode.listeners = pace, {}


def is_hidden() -> bool:
    """Whether the running code is only being compiled or captured, and so tells nothing about the loop."""
    if is_compiling():
        return True
    return core.current.episode.state[Progress].has_captured and torch.cuda.is_current_stream_capturing()
