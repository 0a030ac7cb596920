"""Where a chart's points, ticks and marks go in the HTML report's SVG."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from torchsan.findings import Chart, Series
from torchsan.report.charts import figure

WIDTH, HEIGHT = 860, 250
LEFT, RIGHT, TOP, BOTTOM = 64, 830, 30, 220
NOT_FINITE_ROW = 12
MOST_DOTS = 48
MOST_MARKS = 120
TICKS = 4
CHARACTER_WIDTH, LONGEST_PLACE = 7.5, 24


class Point(NamedTuple):
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class Curve:
    name: str
    lines: list[list[Point]]
    """The curve's pieces. It breaks off at each value that is not finite."""
    dots: list[Point]
    not_finite: list[Point]


class Plot:
    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        known = [value for series in chart.series for value in series.values if _is_finite(value)]
        self._least = min((abs(value) for value in known if value), default=1.0)
        heights = [self._height(value) for value in known if value is not None]
        self._levels = round_levels(min(heights, default=0), max(heights, default=1), whole=chart.is_logarithmic)

    @property
    def curves(self) -> list[Curve]:
        return list(map(self._curve, self._chart.series))

    @property
    def y_ticks(self) -> list[Point]:
        return [Point(LEFT, self._y(level), self._level_text(level)) for level in self._levels]

    @property
    def x_ticks(self) -> list[Point]:
        """Label as many places as there is room for."""
        places = [p if len(p) <= LONGEST_PLACE else f"…{p[1 - LONGEST_PLACE :]}" for p in self._chart.places]
        room = (RIGHT - LEFT) // (1.5 * CHARACTER_WIDTH * (max(map(len, places), default=0) + 2))
        stride = max(math.ceil(len(places) / room), 1)
        return [Point(self._x(at), BOTTOM, places[at]) for at in range(0, len(places), stride)]

    def _curve(self, series: Series) -> Curve:
        points = [self._point(series, at) for at in range(len(series.values))]
        runs = groupby(points, key=lambda point: point.y != NOT_FINITE_ROW)
        lines = [list(run) for is_finite, run in runs if is_finite]
        dots = [point for line in lines for point in line if len(points) <= MOST_DOTS or len(line) == 1]
        marks = [point for point in points if point.y == NOT_FINITE_ROW]
        return Curve(series.name, lines, dots, marks[:: len(marks) // MOST_MARKS + 1])

    def _point(self, series: Series, at: int) -> Point:
        value = series.values[at] if _is_finite(series.values[at]) else None
        y = NOT_FINITE_ROW if value is None else self._y(self._height(value))
        return Point(self._x(at), y, f"{series.name}, {self._chart.axis} {self._chart.places[at]}: {figure(value)}")

    def _height(self, value: float) -> float:
        """Map a value onto the y axis. On a logarithmic one, zero lies with the least value."""
        if self._chart.is_logarithmic:
            return math.log10(abs(value) or self._least)
        return max(-1e300, min(value, 1e300))

    def _level_text(self, level: float) -> str:
        if not self._chart.is_logarithmic:
            return f"{level:.6g}"
        return f"{10**level:g}" if abs(level) <= 3 else f"1e{level:.0f}"

    def _x(self, at: int) -> float:
        last = len(self._chart.places) - 1
        return round(LEFT + (RIGHT - LEFT) * (at / last if last else 0.5), 1)

    def _y(self, height: float) -> float:
        low, high = self._levels[0], self._levels[-1]
        return round(BOTTOM - (BOTTOM - TOP) * (height - low) / (high - low), 1)


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def round_levels(low: float, high: float, *, whole: bool) -> list[float]:
    """Choose round numbers for the ticks that enclose a range."""
    rough = max((high - low) / TICKS or abs(high) * (not whole) / TICKS or 1, abs(high) * 1e-5, 1e-300, whole)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * count for count in range(first, max(math.ceil(high / step), first + 1) + 1)]
