"""What one process records. Named tuples are stored as JSON arrays, and data classes as objects."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Place(NamedTuple):
    """An op, and the user's line that ran it. For a backward op, that is its forward line."""

    op: str
    phase: str
    file: str = ""
    line: int = 0
    source: str = ""
    start: int = 0
    end: int = 0


class Call(NamedTuple):
    """The fingerprint of one call of an op."""

    place: int
    inputs: int
    outputs: int
    total: float | None
    """The sum of the fp64 result. None where equal inputs need not give an equal result."""
    slack: float
    """How far two honest totals may lie apart."""


class MarkKind(StrEnum):
    BATCH = "batch"
    INPUT = "input"
    DRAW = "draw"
    LOSS = "loss"
    WEIGHTS = "weights"
    GRADIENTS = "gradients"


class Mark(NamedTuple):
    """The fingerprint of a tensor that every setting has, whichever ops compute it."""

    kind: MarkKind
    place: int
    shape: list[int]
    digest: int
    norm: float
    shadows: list[float]
    """Projections on fixed directions. Two tensors' shadows lie about as far apart as the tensors do."""


class Stretch(NamedTuple):
    """One step, or a part of a long one."""

    step: int
    calls: list[Call]
    marks: list[Mark]
    rounding: float
    """The epsilon of the coarsest arithmetic so far."""
    has_threads: bool
    """Whether modules ran in several threads, whose order is not fixed."""


@dataclass
class Miss:
    """A call whose result lies further from the fp64 one than rounding explains."""

    place: int
    step: int
    position: int
    """How many calls came before it."""
    dtype: str
    share: float
    """The error, as a multiple of what rounding explains."""
    wrong: int
    size: int
    index: list[int]
    got: float
    expected: float
    module: str | None = None
    repeats: int = 0
    capsule: int | None = None
    is_repeatable: bool = False


@dataclass
class Summary:
    name: str
    torch: str
    started: float
    rank: int | None = None
    is_worker: bool = False
    steps: int = 0
    fingerprinted_steps: int | None = None
    """Set once the size cap is reached."""
    refereed: int = 0
    on_gpu: int = 0
    is_compiled: bool = False
    unrefereed: dict[str, int] = field(default_factory=dict)
    worst: dict[str, float] = field(default_factory=dict)
    """By op: the largest error, as a multiple of what rounding explains."""
    places: list[Place] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    unseeded: int | None = None
    """The place of the first draw from a torch generator that the script had not seeded."""
    losses: list[tuple[int, float]] = field(default_factory=list)
