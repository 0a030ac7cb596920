"""Judge the memory forecast of a full-size rehearsal."""

from collections.abc import Sequence
from dataclasses import replace

from torchsan.findings import Finding
from torchsan.findings.finding import Label
from torchsan.findings.forecast import Fit, Forecast, GpuForecast
from torchsan.findings.rules.device import OUT_OF_MEMORY, TIGHT_MEMORY
from torchsan.runlog import Event, Kind, of_kind
from torchsan.stored.sizes import in_units
from torchsan.stored.typed_json import parse

MOST_LINES = 3


def forecast_in(events: Sequence[Event], errors: Sequence[Finding]) -> Forecast | None:
    """Return the last forecast for each GPU. `errors` are those that ended the command."""
    if not any(start.data.get("full_size") for start in of_kind(events, Kind.COMMAND_STARTED)):
        return None
    latest = {(event.process, event.data["gpu"]): event.data for event in of_kind(events, Kind.FORECAST)}
    gpus = sorted(
        (parse(GpuForecast, data) for data in latest.values()), key=lambda gpu: (gpu.rank, gpu.gpu, gpu.needed)
    )
    guesses = (parse(Label, event.data) for event in of_kind(events, Kind.MADE_UP))
    lines = {(guess.file, guess.line): guess for guess in guesses}
    forecast = Forecast(
        list({(gpu.rank, gpu.gpu): gpu for gpu in gpus}.values()), [lines[key] for key in sorted(lines)]
    )
    if any(error.rule is OUT_OF_MEMORY for error in errors) and (fullest := forecast.fullest):
        forecast.gpus[forecast.gpus.index(fullest)] = replace(fullest, has_run_out=True)
    return forecast


def findings_of(forecast: Forecast | None) -> list[Finding]:
    if forecast is None or (gpu := forecast.fullest) is None or gpu.verdict is Fit.FITS or gpu.has_run_out:
        return []
    is_tight = gpu.verdict is Fit.TIGHT
    missing = (gpu.peak_reserved if is_tight else gpu.peak_allocated) + gpu.allowance - gpu.capacity
    what = "with the allocator's cache the job takes" if is_tight else "the job needs at least"
    message = f"cuda:{gpu.gpu} has {in_units(gpu.capacity)}, and {what} {in_units(gpu.capacity + missing)}"
    marked = [replace(each.line, text=f"holds {in_units(each.size)} at the peak") for each in gpu.lines[:MOST_LINES]]
    enough = [change for change, saved in gpu.savings.items() if saved >= missing]
    if is_tight:
        fix = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" + "".join(f", or {each}" for each in enough[:1])
    elif enough:
        fix = ", or ".join(enough)
    else:
        fix = f"save {in_units(missing)} with a far smaller batch or model, or with more or larger GPUs"
    notes = [f"to {change} would save about {in_units(saved)}" for change, saved in gpu.savings.items()]
    if is_tight:
        notes.insert(0, "the live tensors fit, so it runs if the allocator can free enough of its cache in time")
    ranks = sorted({each.rank for each in forecast.gpus if each.verdict is gpu.verdict})
    finding = Finding(TIGHT_MEMORY if is_tight else OUT_OF_MEMORY, message, next(iter(marked), gpu.peak_at), fix)
    has_ranks = len({each.rank for each in forecast.gpus}) > 1
    is_marked = gpu.peak_at and any((each.file, each.line) == (gpu.peak_at.file, gpu.peak_at.line) for each in marked)
    symptom = replace(gpu.peak_at, text="") if gpu.peak_at and is_marked else gpu.peak_at
    details = {"symptom": symptom, "trail": marked[1:], "notes": notes, "ranks": ranks if has_ranks else []}
    return [replace(finding, subject="memory", step=gpu.step, **details)]  # type: ignore[arg-type]
