"""What the supervisor asks of a traced run, and what `scale` hears back. Needs no torch."""

import json
import os
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from torchsan.findings import Chart, Problem


class Role(StrEnum):
    MANY = "many"
    """The run on N GPUs."""
    ONE = "one"
    """The run on one GPU, which is fed the other's samples and compares itself with it."""
    JOB = "job"
    """The run that saves a checkpoint."""
    RESTART = "restart"


@dataclass(frozen=True)
class Order:
    role: str
    folder: str
    steps: int = 0
    """How many to compare."""
    gpus: int = 0
    group: int = 0
    """How many of the ranks' batches make one batch for one GPU. By default, one from each rank."""
    widens: bool = True
    """Whether half precision becomes float32."""
    signal: int | None = None
    """The signal that the job is sent. With 0 it gets none, but is traced as if it had saved then."""

    def encode(self) -> str:
        return json.dumps(asdict(self))

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)


# Files in the order's folder.
COMPARISON, SEVERAL_GPUS = "comparison.json", "several-gpus"
STEADIED, WIDENED, UNCLIPPED = "steadied", "widened", "unclipped"


@dataclass
class Comparison:
    steps: int = 0
    """Those that were compared."""
    findings: list[dict[str, Any]] = field(default_factory=list)
    problem: Problem | None = None
    group: int = 0
    """Set if the run must be repeated with this `Order.group`."""
    norms: list[float] = field(default_factory=list)
    """Of the gradients that differed, where only a repeat can rule out chance."""
    chart: Chart | None = None
    remarks: list[str] = field(default_factory=list)
