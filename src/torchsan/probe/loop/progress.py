"""Where the training loop stands, and the schedule that says which steps are sampled."""

import sys
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from enum import Enum, auto
from threading import current_thread, get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from torchsan.compat.compiler import frame_callback
from torchsan.compat.internals import shapes_of
from torchsan.compat.modes import next_node_number
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, Stack, site_of
from torchsan.probe.core import When
from torchsan.probe.dataparallel.data_parallel import running_replica
from torchsan.probe.events.loop import CaptureStarting
from torchsan.probe.patches import Patches

FIRST_STEPS, STEADY_AFTER, THEN_EVERY = 3, 16, 1024
REST_AFTER = 3
"""So many steps after a sampled one, the listeners that it has woken may rest again."""
MOST_SHAPES = 4
"""Inputs of ever new lengths must not keep every step sampled."""
MOST_OPTIMIZERS = 16
"""Nor must a line that makes ever new optimizers, as for the clients in federated learning."""
MOST_CALLS_FOLLOWED, MOST_REPEATS = 20_000, 1000
"""After this many calls into torch with no training among them, each line is followed only this many more times."""


class Phase(Enum):
    DATA = auto()
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()


class _Thread(threading.local):
    is_in_model = False
    is_in_users_call = False
    is_in_whole_call = False
    """The running module is taped as one call, and its parts are not observed."""
    skips_modules = False
    """It is also the user's call, and no GPU is virtual. Nothing is then left to do for a part."""
    is_loading = is_in_grad = False
    nodes_at_last_pass = 0
    """Each thread numbers autograd's nodes on its own."""


thread = _Thread()


class Progress:
    """One episode's phase and model, and its schedule of sampled steps.

    Evaluation, generation and rollouts take no steps. So in a long stretch of inference, the inside of each model's
    call is steady. What the script does with the results keeps the pace of the step.
    """

    def __init__(self) -> None:
        self.phase = Phase.DATA
        self.backward_passes = 0
        self.passes_in_step = 0
        self.passes = 0
        """Those of `backward` and of `autograd.grad` that have ended."""
        self.site_of_pass: Site | None = None
        self.calls = self.calls_in_pass = self._most_calls = 0
        """The calls of models with gradients enabled: all, those since the last pass, and the most between two."""
        self.has_captured = False
        self.trainer: threading.Thread | None = None
        """The one thread whose training is watched. To read gradients that another is changing can crash."""
        self.trainer_id: int | None = None
        self._claiming = threading.Lock()
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._age = 0
        """Steps since the program last changed."""
        self._steady_after = STEADY_AFTER
        self._inferences = self._followed = 0
        """The calls of models for inference, and those into torch that were followed, since training last went on."""
        self._repeats, self._optimizers = Counter[Site | None](), Counter[Stack]()
        self._shapes_seen = defaultdict[object, set[object]](set)

    @property
    def model(self) -> nn.Module | None:
        """The latest module with parameters that was called with gradients enabled."""
        return self._model()

    def working_thread(self) -> threading.Thread | None:
        """Return this thread, or the trainer if this one only helps, as a replica's or autograd's does."""
        if (me := current_thread()) is self.trainer:
            return me
        is_helper = isinstance(me, threading._DummyThread) or running_replica()
        return self.trainer if is_helper else me

    def is_in_other_thread(self) -> bool:
        """Whether this thread works beside a living trainer. The main thread never does: it takes over."""
        if self.trainer is None or self.trainer is current_thread():
            return False
        return self.trainer.is_alive() and self.working_thread() not in (self.trainer, threading.main_thread())

    def claim(self) -> bool:
        """Make this thread the trainer, if it may be."""
        if self.trainer is current_thread():
            return True
        with self._claiming:
            if may_be := not self.is_in_other_thread():
                self.trainer = self.working_thread()
                self.trainer_id = self.trainer.ident if self.trainer else None
        return may_be

    def note_call(self, module: nn.Module, args: tuple[Any, ...], has_grad: bool) -> None:
        """Count a model's call. Start the schedule again if its kind is new, or its shapes are."""
        seen = self._shapes_seen[type(module), module.training, has_grad]
        if len(seen) < MOST_SHAPES and (shapes := shapes_of(args)) not in seen:
            seen.add(shapes)
            self.restart()
        if has_grad and module.training:
            self.go_on_training()
        elif not thread.is_in_model:
            self._inferences += 1
        if has_grad:
            self.phase = Phase.FORWARD
            self.calls += 1
            self.calls_in_pass += 1
            if self.calls_in_pass == 2 * self._most_calls + 1 and self.passes:
                self.restart()  # A new kind of loop, with no backward.
            if self._model() is not module and next(module.parameters(), None) is not None:
                self._model = weakref.ref(module)

    def rest_in_inference(self) -> Callable[[], None] | None:
        """Make a model's coming call steady, if many have been seen. Return the function that ends that."""
        episode = core.current.episode
        is_seen = self._inferences > STEADY_AFTER and (not episode.pace or self._followed > MOST_CALLS_FOLLOWED)
        if episode.is_steady or not is_seen:
            return None
        pace, outside = self._pace(), episode.listeners
        episode.pace, episode.is_steady, episode.listeners = When.ALWAYS, True, {}
        inside = episode.listeners

        def wake() -> None:
            episode.pace, episode.is_steady = self._pace()
            episode.listeners = outside if episode.listeners is inside and self._pace() == pace else {}

        return wake

    def go_on_training(self) -> None:
        self._inferences = self._followed = 0
        self._repeats.clear()

    def count_call(self) -> bool:
        """Count a call into torch in a sampled step. Return False within a long loop, as one that prepares data."""
        self._followed += 1
        if self._followed <= MOST_CALLS_FOLLOWED:
            return True
        self._repeats[site := site_of(sys._getframe(2))] += 1
        return self._repeats[site] <= MOST_REPEATS

    def note_optimizer(self, made: Stack) -> None:
        self._optimizers[made] += self._age > 0
        if self._optimizers[made] <= MOST_OPTIMIZERS or self._age >= THEN_EVERY:
            self.restart()
        bus.refresh()

    def end_pass(self, site: Site | None) -> None:
        self.passes += 1
        self._most_calls, self.calls_in_pass = max(self._most_calls, self.calls_in_pass), 0
        self.site_of_pass, thread.nodes_at_last_pass = site, next_node_number()

    def end_step(self) -> None:
        self.phase, self.passes_in_step = Phase.DATA, 0
        self._age += 1
        self._set_pace()

    def restart(self) -> None:
        self._age, self._steady_after = 0, STEADY_AFTER
        self._set_pace()

    def suspect(self) -> None:
        """Take none of the next steps for steady, so that a fault which recurs is seen in full."""
        self._steady_after = self._age + STEADY_AFTER
        self._set_pace()

    def _set_pace(self) -> None:
        self.go_on_training()
        episode, pace = core.current.episode, self._pace()
        if _is_sampled(self._age - REST_AFTER) or pace != (episode.pace, episode.is_steady):
            (episode.pace, episode.is_steady), episode.listeners = pace, {}

    def _pace(self) -> tuple[When, bool]:
        """Return the pace of the present step, and whether it is steady."""
        pace = When.FIRST if self._age < FIRST_STEPS else When.SAMPLED if _is_sampled(self._age) else When.ALWAYS
        return pace, not pace and self._age > self._steady_after


def _is_sampled(age: int) -> bool:
    return age & (age - 1) == 0 or age % THEN_EVERY == 0


def is_hidden() -> bool:
    """Whether the running code tells nothing about the loop: it is compiled or being captured, or is not its own."""
    if is_compiling() or frame_callback() is not None:
        return True
    progress = core.current.episode.state[Progress]
    if progress.has_captured and torch.cuda.is_current_stream_capturing():
        return True
    return progress.trainer_id != get_ident() and progress.is_in_other_thread()


def install(patches: Patches) -> None:
    for graph in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
        patches.wrap(graph, "capture_begin", _capture)


def _capture(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    bus.publish(CaptureStarting())
    core.of_episode(Progress).has_captured = True
    original(*args, **kwargs)
