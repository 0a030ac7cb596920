"""The memory forecast in words, bars and a timeline, for the terminal and the HTML report."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.text import Text

from torchsan.findings.forecast import PARTS, Fit, Forecast, GpuForecast
from torchsan.report import plot
from torchsan.report.text import short_path, styled
from torchsan.stored.sizes import in_units

BAR_WIDTH, MOST_GUESSES, LEAST_SHARE = 40, 8, 0.02
VERDICTS = {Fit.FITS: "bold green", Fit.TIGHT: "bold yellow", Fit.DOES_NOT_FIT: "bold red"}
COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "dim", "dim")
WITHOUT_VALUES = "large tensors had no values, so NaN, scale, drifting weights and what else needs them went unchecked"


def headline(forecast: Forecast) -> str:
    if (gpu := forecast.fullest) is None:
        return "nothing was put on a GPU"
    verdict = gpu.verdict.replace("-", " ") + " as far as it ran" * forecast.is_cut_short
    return f"{verdict}, with {in_units(gpu.needed)} of the {in_units(gpu.capacity)} on one {gpu.name}"


def shares(gpu: GpuForecast) -> dict[str, int]:
    """Split all that the GPU needs."""
    return {**gpu.parts, "allocator's cache": gpu.peak_reserved - gpu.peak_allocated, "CUDA and NCCL": gpu.allowance}


def holders(gpu: GpuForecast, path: Callable[[str], str] = short_path) -> dict[str, dict[str, int]]:
    lines = {
        f"{path(each.line.file)}:{each.line.line}  {each.line.source.strip()[:64]}": each.size for each in gpu.lines
    }
    tables = {"by module": gpu.modules, "by line": lines}
    least = LEAST_SHARE * gpu.peak_allocated
    return {title: {name: size for name, size in table.items() if size >= least} for title, table in tables.items()}


def forecast_lines(forecast: Forecast) -> Iterator[Text]:
    gpu = forecast.fullest
    yield styled(("memory: ", "bold"), (headline(forecast), VERDICTS[gpu.verdict] if gpu else ""))
    if gpu:
        yield from _bars(gpu)
        for title, table in holders(gpu).items():
            for at, (name, size) in enumerate(table.items()):
                yield styled(f"  {'' if at else title:18}{in_units(size):>11}  {name}")
    for each in forecast.gpus:
        place = f"rank {each.rank}, cuda:{each.gpu}"
        peaks = f"peak allocated {in_units(each.peak_allocated)}, reserved {in_units(each.peak_reserved)}"
        yield styled(f"  {place:19}{peaks}: ", (each.verdict.replace("-", " "), VERDICTS[each.verdict]))
    if forecast.largest_batch is not None:
        yield styled(("largest batch that fits: ", "bold"), str(forecast.largest_batch or "none"))
    yield styled(("note: ", "bold"), WITHOUT_VALUES)
    if forecast.guesses:
        yield styled(("note: ", "bold"), "these lines read a made-up value, and may act otherwise on the real one:")
    for guess in forecast.guesses[:MOST_GUESSES]:
        yield styled(f"  {short_path(guess.file)}:{guess.line}  {guess.source.strip()[:90]}")
    if len(forecast.guesses) > MOST_GUESSES:
        yield styled(f"  and {len(forecast.guesses) - MOST_GUESSES} more, listed by --json")


def _bars(gpu: GpuForecast) -> Iterator[Text]:
    """Draw each share where the one above ends, against a line at the GPU's capacity."""
    scale, total = BAR_WIDTH / max(gpu.needed, gpu.capacity), 0
    edge = round(gpu.capacity * scale)
    for (name, size), colour in zip(shares(gpu).items(), COLOURS, strict=False):
        start, total = round(total * scale), total + size
        row = (" " * start + "█" * (round(total * scale) - start)).ljust(edge)
        yield styled(f"  {name:18}{in_units(size):>11}  ", (row[:edge], colour), "│", (row[edge:], "red"))


class Timeline(NamedTuple):
    """The shapes of the HTML report's SVG."""

    areas: dict[str, str]
    reserved: str
    limit: float
    ticks: list[plot.Point]


def timeline(gpu: GpuForecast) -> Timeline:
    moments, room = gpu.timeline * (1 + (len(gpu.timeline) == 1)), gpu.capacity - gpu.allowance
    top = max(gpu.peak_reserved, min(room, 3 * gpu.peak_reserved), 1)

    def height(size: float) -> float:
        return round(plot.BOTTOM - (plot.BOTTOM - plot.TOP) * size / top, 1)

    def points(sizes: list[int]) -> list[str]:
        stride = (plot.RIGHT - plot.LEFT) / max(len(sizes) - 1, 1)
        return [f"{plot.LEFT + at * stride:.1f},{height(size)}" for at, size in enumerate(sizes)]

    edges = [points([sum(moment[:count]) for moment in moments]) for count in range(len(PARTS) + 1)]
    areas = {part: " ".join(edges[at + 1] + edges[at][::-1]) for at, part in enumerate(PARTS)}
    unit, name = (1 << 30, "GiB") if top >= 1 << 30 else (1 << 20, "MiB")
    levels = [level for level in plot.round_levels(0, top / unit, whole=False) if level * unit <= top]
    ticks = [plot.Point(plot.LEFT, height(level * unit), f"{level:g} {name}") for level in levels]
    return Timeline(areas, " ".join(points([moment[-1] for moment in moments])), height(room) * (room <= top), ticks)
