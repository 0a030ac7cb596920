"""A chart in a few lines of text: the figures themselves if they are few, else a bar for each stretch."""

import math
from collections.abc import Iterator, Sequence

from torchsan.findings import Chart

MOST_ROWS = 12
WIDTH = 60
BARS = "▁▂▃▄▅▆▇█"
NOT_FINITE = "!"


def chart_lines(chart: Chart) -> Iterator[str]:
    return _table(chart) if len(chart.places) <= MOST_ROWS else _bars(chart)


def figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"


def _table(chart: Chart) -> Iterator[str]:
    columns = [[chart.axis, *chart.places], *([series.name, *map(figure, series.values)] for series in chart.series)]
    widths = [max(map(len, column)) for column in columns]
    for place, *figures in zip(*columns, strict=True):
        yield "  ".join([place.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])


def _bars(chart: Chart) -> Iterator[str]:
    heights = [[_height(value, chart) for value in _thinned(series.values)] for series in chart.series]
    known = [height for row in heights for height in row if height is not None]
    low, high = min(known, default=0.0), max(known, default=0.0)
    width = max(len(name) for name in (chart.axis, *(series.name for series in chart.series)))
    for series, row in zip(chart.series, heights, strict=True):
        bars = "".join(NOT_FINITE if height is None else _bar(height - low, high - low) for height in row)
        yield f"{series.name:<{width}}  {bars}  {figure(series.values[0])} to {figure(series.values[-1])}"
    yield f"{chart.axis:<{width}}  {chart.places[0]} to {chart.places[-1]}"


def _thinned(values: Sequence[float | None]) -> list[float | None]:
    """Shorten a series to the chart's width, by the mean of each stretch."""
    length = math.ceil(len(values) / WIDTH)
    stretches = [values[start : start + length] for start in range(0, len(values), length)]
    return [None if None in stretch else sum(filter(None, stretch)) / len(stretch) for stretch in stretches]


def _height(value: float | None, chart: Chart) -> float | None:
    return math.log10(max(abs(value), 1e-12)) if value is not None and chart.is_logarithmic else value


def _bar(height: float, span: float) -> str:
    return BARS[round(height / span * (len(BARS) - 1))] if span else BARS[0]
