"""Find the largest value of `{batch}` that fits. Memory grows almost in a line, so a few runs are enough."""

from collections.abc import Callable
from dataclasses import replace

from torchsan.findings import Severity, Verdict
from torchsan.findings.forecast import Fit
from torchsan.supervisor.reruns import Reruns
from torchsan.supervisor.spec import RunSpec

PLACEHOLDER = "{batch}"
FIRST_TRIES = (2, 16)
MOST_RUNS, MOST_GROWTH = 10, 64


def largest_batch(spec: RunSpec, tell: Callable[[int], None]) -> Verdict:
    """Return the verdict on the largest batch that fits, or on the first run that fails for another reason."""
    reruns, spare = Reruns(), dict[int, int]()
    verdicts: dict[int, Verdict] = {}
    batch: int | None = FIRST_TRIES[0]
    while batch is not None and len(spare) < MOST_RUNS:
        tell(batch)
        command = tuple(word.replace(PLACEHOLDER, str(batch)) for word in spec.command)
        verdict = verdicts[batch] = reruns.run(replace(spec, command=command))
        gpu = verdict.forecast and verdict.forecast.fullest
        has_error = any(each.severity is Severity.ERROR and each.subject != "memory" for each in verdict.findings)
        has_failed = verdict.has_failed and not (gpu and gpu.has_run_out)
        if not gpu or has_error or has_failed or verdict.problems or verdict.interrupted_by:
            return replace(verdict, remarks=[*verdict.remarks, f"the search ended early, at a batch of {batch}"])
        spare[batch] = gpu.capacity - gpu.needed if gpu.verdict is Fit.FITS else min(gpu.capacity - gpu.needed, -1)
        batch = next_try(spare)
    largest = max((tried for tried in spare if spare[tried] >= 0), default=0)
    verdict = reruns.with_side_effects(verdicts[largest or min(verdicts)])
    assert verdict.forecast is not None
    remarks = [f"the search stopped after {MOST_RUNS} runs, so a larger batch may fit too"] * (batch is not None)
    forecast = replace(verdict.forecast, largest_batch=largest)
    return replace(verdict, forecast=forecast, remarks=[*verdict.remarks, *remarks])


def next_try(spare: dict[int, int]) -> int | None:
    """Choose a batch from the bytes that each one tried has left spare, or None once the largest is known."""
    low = max((batch for batch in spare if spare[batch] >= 0), default=0)
    high = min((batch for batch in spare if batch > low), default=None)
    if high == low + 1:
        return None
    if len(spare) == 1:
        return FIRST_TRIES[1] if low else 1
    one, other = sorted(spare, key=lambda batch: abs(spare[batch]))[:2]
    slope = (spare[other] - spare[one]) / (other - one)
    if slope >= 0:
        return low * MOST_GROWTH if high is None else (low + high) // 2
    return max(low + 1, min(int(one - spare[one] / slope), low * MOST_GROWTH if high is None else high - 1))
