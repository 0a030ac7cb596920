"""How much memory each GPU needs, as a full-size rehearsal forecasts it. All sizes are in bytes."""

from dataclasses import dataclass, field
from enum import StrEnum

from torchsan.findings.finding import Label

PARTS = ("weights", "gradients", "optimizer state", "activations", "buffers")


class Fit(StrEnum):
    FITS = "fits"
    TIGHT = "tight"
    DOES_NOT_FIT = "does-not-fit"


@dataclass(frozen=True)
class Holding:
    """What one line has allocated of the peak."""

    line: Label
    size: int


@dataclass(frozen=True)
class GpuForecast:
    rank: int
    gpu: int
    name: str
    capacity: int
    allowance: int
    """For the CUDA context and NCCL."""
    peak_allocated: int
    peak_reserved: int
    step: int
    peak_at: Label | None
    parts: dict[str, int]
    """They add up to `peak_allocated`."""
    modules: dict[str, int]
    lines: list[Holding]
    savings: dict[str, int]
    """For each change that would help, by how much it would lower `peak_allocated`."""
    timeline: list[list[int]]
    """Moments of the step with the peak. Each has the size of each of `PARTS`, and then the reserved bytes."""
    has_run_out: bool = False
    """The script has failed with CUDA's out-of-memory error, so its peak is higher yet."""

    @property
    def needed(self) -> int:
        return self.peak_reserved + self.allowance

    @property
    def verdict(self) -> Fit:
        if self.has_run_out or self.peak_allocated + self.allowance > self.capacity:
            return Fit.DOES_NOT_FIT
        return Fit.TIGHT if self.needed > self.capacity else Fit.FITS


@dataclass(frozen=True)
class Forecast:
    gpus: list[GpuForecast]
    guesses: list[Label] = field(default_factory=list)
    """The lines that read a made-up value."""
    largest_batch: int | None = None
    is_cut_short: bool = False
    """The command did not run its course, so the real peak may be higher."""

    @property
    def fullest(self) -> GpuForecast | None:
        return max(self.gpus, key=lambda gpu: (list(Fit).index(gpu.verdict), gpu.needed), default=None)
