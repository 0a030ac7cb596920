"""Compare the whole course of two processes: how many steps they ran, and whether they stayed finite.

This rests on the summaries, which the size cap does not end.
"""

import statistics
from collections.abc import Iterator

from torchsan.diff.compare.first_difference import Difference
from torchsan.recordings import MarkKind, Moment, Phase, Place
from torchsan.recordings.reading import Process

KINDS = {
    "outputs": MarkKind.OUTPUT,
    "buffers": MarkKind.OUTPUT,
    "results": MarkKind.RESULT,
    "loss": MarkKind.LOSS,
    "gradients": MarkKind.GRADIENTS,
    "weights": MarkKind.WEIGHTS,
}
CLOSE_CALL = 1000
"""A test of the loss may go either way unless the loss changes in a step by this many times the sides' gap."""


def non_finite_differences(a: Process, b: Process) -> Iterator[Difference]:
    if hides_scaling(a) or hides_scaling(b):
        return
    for ours, theirs in (a, b), (b, a):
        mine, others = _non_finite(ours), _non_finite(theirs)
        for what, moment in mine.items():
            is_seen = what == "loss" or not is_old(theirs)
            twin = others.get(what)
            has_got_there = moment.step < theirs.summary.steps or theirs.summary.steps == ours.summary.steps
            if what in KINDS and is_seen and has_got_there and (twin is None or twin.step > moment.step):
                noticed = ours.place(moment.place)
                # Two runs that explode need not overflow in the same step, and a metric may divide by a count of 0.
                is_certain = (twin is None or moment.step == 0) and what != "results"
                origin = _first_non_finite(ours, theirs, moment) or noticed
                where = noticed, origin, moment.position
                yield Difference(moment.step, KINDS[what], "", *where, is_certain, ours, theirs, non_finite=what)


def non_finite_from(process: Process) -> int | None:
    """The first step with a NaN or Inf. Results do not count: one may be the norm of gradients that a scaler drops."""
    return min((moment.step for what, moment in _non_finite(process).items() if what != "results"), default=None)


def _non_finite(process: Process) -> dict[str, Moment]:
    summary = process.summary
    if summary.non_finite is not None:
        return summary.non_finite
    places = (number for number, place in enumerate(summary.places) if place.op == MarkKind.LOSS)
    step = next((step for step, loss in summary.losses if loss is None), None)
    return {} if step is None else {"loss": Moment(step, 0, next(places, 0))}


def _first_non_finite(ours: Process, theirs: Process, moment: Moment) -> Place | None:
    """The op that began the last run of non-finite results, leaving out what the other side has too, such as masks."""
    found = []
    for process in ours, theirs:
        prints = next((prints for prints in process.steps() if prints.step == moment.step), None)
        calls = prints.calls[: moment.position if process is ours else None] if prints else []
        found.append([process.place(call.place) for call in calls if call.norm is None and call.total is None])
    shared = {(place.op, place.source) for place in found[1]}
    return next((place for place in found[0] if (place.op, place.source) not in shared), None)


def length_differences(
    a: Process, b: Process, last_step: int, *, may_drift: bool, is_coarse: bool
) -> Iterator[Difference]:
    short, long = sorted((a, b), key=lambda process: (process.summary.steps, process.summary.model_calls))
    ours, theirs = a.summary, b.summary
    if short.summary.was_stopped or _is_cut(short, last_step):
        return
    if ours.steps or theirs.steps:
        if ours.steps == theirs.steps or ours.steps - ours.skipped == theirs.steps - theirs.skipped > 0:
            return
        step, kind, counts = short.summary.steps, MarkKind.WEIGHTS, f"{ours.steps:,} steps against {theirs.steps:,}"
        is_open = may_drift and step > 0 and _has_read(long, step) and may_branch(a, b, step, is_coarse=is_coarse)
        is_open |= hides_scaling(short)
    else:
        extra_calls = ours.model_calls - theirs.model_calls
        if extra_calls in (0, ours.repeated_calls - theirs.repeated_calls) or is_old(a) or is_old(b):
            return
        step, kind = 0, MarkKind.OUTPUT
        counts = f"{ours.model_calls:,} calls of a model against {theirs.model_calls:,}"
        # A warm-up on one side has a line of its own, and generating text stops at a token.
        is_open = (is_coarse and bool(_places(long, MarkKind.RESULT))) or _lines(a) != _lines(b) != set()
    others = (place for place in long.summary.places if place.phase is Phase.OPTIMIZER)
    place = next(iter(_places(long, kind)), None) or next(others, Place("", Phase.OPTIMIZER))
    yield Difference(step, kind, "", place, place, 0, not is_open, a, b, counts=counts)


def may_branch(a: Process, b: Process, step: int, *, is_coarse: bool) -> bool:
    """Whether drift may have sent the sides different ways by this step, as through early stopping."""
    if not (_has_read(a, step) or _has_read(b, step)):
        return False
    losses = [(ours, theirs) for number, ours, theirs in _common_losses(a, b) if number <= step]
    if is_coarse or not losses:
        return True
    change = abs(losses[-1][0] - (losses[-2][0] if len(losses) > 1 else 0.0))
    return max(abs(ours - theirs) for ours, theirs in losses[-2:]) * CLOSE_CALL >= change


def doubts(a: Process, b: Process, last_step: int) -> Iterator[str]:
    """Yield the reasons why the two summaries do not show that the sides agree."""
    ours, theirs = a.summary, b.summary
    if _is_cut(a, last_step) or _is_cut(b, last_step):
        yield "a process was killed before it could finish its recording"
    stops = {summary.steps - summary.skipped for summary in (ours, theirs)}
    if len(stops) > 1 and ours.steps != theirs.steps and (ours.was_stopped or theirs.was_stopped):
        yield f"--steps stopped one side, so they ran {ours.steps:,} steps against {theirs.steps:,}"
    if ours.skipped != theirs.skipped and not (is_old(a) or is_old(b)):
        yield f"a GradScaler skipped {ours.skipped:,} of {ours.steps:,} steps on side a, and {theirs.skipped:,} on b"
    if len(losses := _common_losses(a, b)) > 1:
        _, *curves = zip(*losses, strict=True)
        ends = [statistics.median(curve[-max(1, len(curve) // 8) :]) for curve in curves]
        if abs(ends[0] - ends[1]) > max(min(max(map(abs, curve)) for curve in curves), 1e-3):
            yield f"their losses end far apart, at about {ends[0]:.4g} and {ends[1]:.4g}"


def is_old(process: Process) -> bool:
    """Whether a release that left out updates and outputs recorded the process."""
    return process.summary.non_finite is None


def hides_scaling(process: Process) -> bool:
    """Whether an old recording holds a GradScaler's scaled losses, without a count of its skipped steps."""
    return is_old(process) and any(op.startswith("_amp_") for op in process.summary.unrefereed)


def is_capped(*processes: Process) -> bool:
    return any(process.summary.fingerprinted_steps is not None for process in processes)


def _is_cut(process: Process, last_step: int) -> bool:
    return process.summary.is_cut or process.summary.steps < last_step


def _has_read(process: Process, step: int) -> bool:
    return process.summary.first_read is not None and process.summary.first_read <= step


def _common_losses(a: Process, b: Process) -> list[tuple[int, float, float]]:
    theirs = dict(b.summary.losses)
    pairs = ((step, loss, theirs.get(step)) for step, loss in a.summary.losses)
    return [(step, ours, other) for step, ours, other in pairs if ours is not None and other is not None]


def _places(process: Process, kind: MarkKind) -> list[Place]:
    return [place for place in process.summary.places if place.op == kind]


def _lines(process: Process) -> set[str]:
    return {place.source for place in _places(process, MarkKind.OUTPUT)}
