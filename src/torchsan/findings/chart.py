"""Numbers that explain a finding or a run, for the reports to draw."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Series:
    name: str
    values: list[float | None]
    """One for each of the chart's places. None where the value is NaN, infinite or missing."""

    def __post_init__(self) -> None:
        finite = [value if value is not None and math.isfinite(value) else None for value in self.values]
        object.__setattr__(self, "values", finite)


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    """What the places are, in the singular: "step" or "layer"."""
    places: list[str]
    series: list[Series] = field(default_factory=list)
    is_logarithmic: bool = False

    def __post_init__(self) -> None:
        if any(len(series.values) != len(self.places) for series in self.series):
            raise ValueError("a series must have one value for each place")
