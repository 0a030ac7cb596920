"""What one process records. Named tuples are stored as JSON arrays, and data classes as objects."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

COPIES = ("_to_copy", "copy_", "clone")
"""Ops that a setting may add anywhere."""
MOST_OUTPUTS_OF_A_LINE = 128
"""How many outputs of one line get a mark in a step. One more mark stands for all that follow."""


def encode_record(record: object) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"


class Phase(StrEnum):
    INIT = "init"
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Place(NamedTuple):
    """An op, and the user's line that ran it. For a backward op, that is its forward line."""

    op: str
    phase: Phase
    file: str = ""
    line: int = 0
    source: str = ""
    start: int = 0
    end: int = 0


class CallPrint(NamedTuple):
    """The fingerprint of one call of an op."""

    place: int
    norm: float | None
    """The norm of the fp64 result. None if that is tiny or not finite, or equal inputs need not give it again."""
    inputs: int | None
    """A digest of the inputs' bits. This and the total are left out once a step has read many elements."""
    total: float | None
    """The sum of the fp64 result. A digest for integers, and for a result so tiny that its sum would give it away."""


class MarkKind(StrEnum):
    """What a mark is of. Each kind depends on those before it."""

    FIRST_WEIGHTS = "first weights"
    BATCH = "batch"
    INPUT = "input"
    OUTPUT = "output"
    RESULT = "result"
    LOSS = "loss"
    GRADIENTS = "gradients"
    WEIGHTS = "weights"


class Mark(NamedTuple):
    """The fingerprint of values that every setting has, whichever ops compute them."""

    kind: MarkKind
    place: int
    position: int
    """How many of the step's calls came before it."""
    size: int
    digest: int
    norm: float
    shadows: list[float]
    """Projections on fixed directions. Two tensors' shadows lie about as far apart as the tensors do.

    A tiny piece of data has neither these nor a norm, which would give it away, and its digest is of rounded values.
    """
    recipe: int = 0
    """For a result or a loss: a digest of the ops and numbers that made it out of a model's output."""


class Part(NamedTuple):
    """What an update did to one weight tensor, or to a few."""

    gradient: Mark
    change: Mark
    """The mark of each element's change, times the size of its gradient."""
    noise: float
    """How much of that may come from rounding the new weights to their dtype."""


class Update(NamedTuple):
    parts: list[Part]
    mixes: bool
    """Whether an element's change depends on other elements, whose gradients may be all rounding."""
    searches: bool
    """Whether the optimizer computed gradients more than once."""
    reshaping: float = 0.0
    """By what share something else has changed the norm of these weights since their last update, as clipping does."""


class StepPrints(NamedTuple):
    step: int
    calls: list[CallPrint]
    marks: list[Mark]
    is_coarse: bool
    """Whether anything so far was computed in a 16-bit format or in TF32."""
    has_own_draws: bool
    """Whether anything so far drew random numbers that the other side cannot be given."""
    update: Update | None = None
    is_skipped: bool = False
    """Whether a GradScaler left the update out."""


class Moment(NamedTuple):
    step: int
    position: int
    """How many of the step's calls came before it."""
    place: int


class Seeding(NamedTuple):
    """The first time that a line seeded a generator, or used an unseeded one of `random` or NumPy."""

    moment: Moment
    seed: int | None


@dataclass
class Miss:
    """A call whose result lies further from the fp64 one than rounding explains."""

    moment: Moment
    dtype: str
    shape: list[int]
    share: float
    """The error, as a multiple of what rounding explains."""
    wrong: int
    """How many elements are wrong."""
    index: list[int]
    got: str
    expected: str
    module: str | None = None
    repeats: int = 0
    capsule: int | None = None
    why_no_capsule: str | None = None
    is_repeatable: bool = False
    error: str = ""
    """How the element is wrong. A recording has this in place of `got` and `expected`, unless the op is random."""
    own_values: list[str] | None = None
    """The arguments in the capsule that hold values of the user's."""


@dataclass
class Summary:
    name: str
    torch: str
    machine: str
    """The processor's architecture."""
    started: float
    rank: int | None = None
    is_worker: bool = False
    steps: int = 0
    fingerprinted_steps: int | None = None
    """How many steps have fingerprints. None until the size cap is reached."""
    refereed: int = 0
    has_used_gpu: bool = False
    is_compiled: bool = False
    random_ops: list[str] = field(default_factory=list)
    unrefereed: dict[str, int] = field(default_factory=dict)
    worst: dict[str, float] = field(default_factory=dict)
    """By op: the largest error, as a multiple of what rounding explains."""
    places: list[Place] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    seeded_by_us: Moment | None = None
    """The first draw from a torch generator that the script had not seeded."""
    seedings: list[Seeding] = field(default_factory=list)
    losses: list[tuple[int, float | None]] = field(default_factory=list)
    non_finite: dict[str, Moment] | None = None
    """When the outputs, loss and so on first were non-finite. None in older recordings, which lack all that follows."""
    skipped: int = 0
    """How many of the steps a GradScaler left without an update."""
    model_calls: int = 0
    repeated_calls: int = 0
    """Those of them that returned what the call before did, as in a warm-up."""
    first_read: int | None = 0
    """The step in which training first took a computed value out of torch, and so may have branched on one."""
    was_stopped: bool = False
    """Whether `--steps` stopped the process."""
    is_cut: bool = False
    """Whether the process was killed before it could write this for the last time."""
