"""The probe and its episodes, which own all that torchsan remembers in a watched process."""

import functools
import os
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torchsan.config import ProbeOptions
from torchsan.probe.guard import contained
from torchsan.probe.patches import Patches
from torchsan.runlog import EventWriter, RunDirectory

T = TypeVar("T")
SurroundModule = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes torch's own `__call__`, the module and its arguments, and makes the call."""


class When(IntEnum):
    """In which steps an observer looks. The first steps are sampled too."""

    ALWAYS = 0
    SAMPLED = 1
    FIRST = 2


class Subscription(NamedTuple):
    kinds: tuple[type, ...]
    function: Callable[..., object]
    when: When
    owner: type | None
    """For a method: the class, of which each episode has one instance."""
    is_needed: Callable[[Any], object] | None = None
    """Gets that instance. See `bus.only_while`."""


class State(dict[type, Any]):
    """One instance of each class, made on first use."""

    def __missing__(self, kind: type) -> Any:
        return self.setdefault(kind, kind())

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[T]) -> T: ...


class Episode:
    """What one program, test or block has seen."""

    def __init__(self) -> None:
        self.state = State()
        self.patches = Patches()
        self.steps = 0
        self.compiled_steps = 0
        """The steps within compiled code. They are not among `steps`, since the checks have not seen them."""
        self.forgiven = 0
        """The faults that `--keep-going` has gone past."""
        self.pace = When.FIRST
        """Whether the present step is one of the first, a sampled one, or neither. `Progress` sets it."""
        self.is_steady = False
        """The present step is not sampled, and the program has run unchanged for long enough to be trusted."""
        self.calls_to_tell = 0
        """How many more calls are published as `Traced`, if the step is not sampled."""
        self.listeners: dict[type, list[tuple[Subscription, Callable[[Any], object]]]] = {}
        """A cache of who listens to each kind of event at the present pace."""
        self.failed: list[Subscription] = []


class Probe:
    """One activation: its patches, its listeners, and what it knows of objects that outlive an episode."""

    def __init__(self, options: ProbeOptions, log: EventWriter) -> None:
        self.options, self.log = options, log
        self.patches, self.state, self.episode = Patches(), State(), Episode()
        self.subscriptions: list[Subscription] = []
        self.after_fork: list[Callable[[], object]] = []
        """Called in a forked child."""
        self.surround_module: SurroundModule = lambda call, module, args, kwargs: call(module, *args, **kwargs)
        # These are read for every operator or module, hence not in `state`.
        self.tracks_edits = False
        self.writes_from_gpu = 0
        self.on_stamp: Callable[[Any], None] | None = None

    def open(self) -> None:
        """Make this the current probe, until `close`."""
        self.patches.on_undo(functools.partial(_make_current, current))
        _make_current(self)

    def close(self) -> None:
        self.episode.patches.undo()
        self.patches.undo()

    def begin_episode(self) -> None:
        self.episode.patches.undo()
        self.episode = Episode()
        for subscription in self.subscriptions:
            if subscription.owner:
                self.episode.state[subscription.owner]


current = Probe(ProbeOptions(""), EventWriter(RunDirectory("")))
"""The open probe. The initial one has no listeners, and serves wrappers that other code holds after a `close`."""
os.register_at_fork(after_in_child=lambda: [contained(action)() for action in current.after_fork])


def _make_current(probe: Probe) -> None:
    global current
    current = probe


def of_probe(kind: type[T]) -> T:
    return current.state[kind]


def of_episode(kind: type[T]) -> T:
    return current.episode.state[kind]


def steps_done() -> int:
    """Return how many steps the checks have seen."""
    return current.episode.steps


def step_number() -> int:
    """Return the number of the running step as the user counts, with the steps within compiled code."""
    return current.episode.steps + current.episode.compiled_steps
