"""What a comparison showed and covered, and both loss curves."""

from collections import Counter
from collections.abc import Iterator

from torchsan.diff.compare import courses
from torchsan.diff.compare.differences import how_they_differ
from torchsan.diff.compare.scans import Scan
from torchsan.diff.compare.sides import Side, pairs
from torchsan.findings import Chart, Finding, Series, Severity

MOST_NAMED = 4


def loss_chart(a: Side, b: Side) -> Iterator[Chart]:
    for one, other in pairs(a, b):
        ours, theirs = dict(one.summary.losses), dict(other.summary.losses)
        if steps := sorted(ours.keys() & theirs.keys()):
            series = [Series(str(side), [losses[step] for step in steps]) for side, losses in ((a, ours), (b, theirs))]
            title = "loss" if one.summary.rank is None else f"loss on rank {one.summary.rank}"
            yield Chart(title, "step", list(map(str, steps)), series)
            return


def conclusion(a: Side, b: Side, scans: list[Scan], shared: list[str], findings: list[Finding]) -> str:
    """Sum up the comparison. Say that the sides agree only on evidence, and otherwise what is missing."""
    steps = min(a.steps, b.steps)
    extent = f"{steps:,} step{'s' * (steps != 1)}" if steps else "a run with no training step"
    if any(finding.severity is not Severity.NOTE for finding in findings):  # Seen once they are suppressed.
        parts = [f"{a} and {b} differ"]
    elif doubt := next(_doubts(a, b, scans), None):
        parts = [f"{a} and {b} are not shown to compute the same: {doubt}", f"neither has a wrong op in {extent}"]
    else:
        parts = [f"{a} and {b} agree to rounding in {extent}, with the same {'first update' if steps else 'outputs'}"]
        if starts := [step for scan in scans if (step := courses.non_finite_from(scan.a)) is not None]:
            parts.append(f"both have NaN or Inf from step {min(starts):,}")
    parts.append(coverage(a, b))
    if shared:
        parts.append(f"both are equally far from float64 in {_named(shared)}")
    return "; ".join(parts)


def _doubts(a: Side, b: Side, scans: list[Scan]) -> Iterator[str]:
    for side, other in (a, b), (b, a):
        theirs = other.trainers
        if any(
            key not in theirs and (one.summary.steps or one.summary.model_calls) for key, one in side.trainers.items()
        ):
            yield f"a process of side {side.name} has no counterpart"
    busy = [scan for scan in scans if any(one.summary.steps or one.summary.model_calls for one in (scan.a, scan.b))]
    # A launcher that built a tensor or two needs no evidence of its own.
    for scan in busy or [scan for scan in scans if scan.has_same_outputs or scan.differences] or scans:
        rank = "" if scan.a.summary.rank is None else f"on rank {scan.a.summary.rank}, "
        yield from (rank + doubt for doubt in _doubts_in(scan))
    if not scans:
        yield "they have no process in common"


def _doubts_in(scan: Scan) -> Iterator[str]:
    for difference in scan.differences:
        yield f"in step {difference.step:,} they {how_they_differ(difference)}, which rounding may or may not explain"
    yield from scan.doubts
    if scan.has_own_draws:
        yield "they could not be given the same random draws"
    is_capped = courses.is_capped(scan.a, scan.b)
    if courses.is_old(scan.a) or courses.is_old(scan.b):
        if is_capped or not (scan.has_same_weights and scan.a.summary.steps):
            yield "an earlier torchsan made a recording, and left out updates and outputs; record it again"
    elif scan.a.summary.steps:
        if not scan.has_same_update:
            yield "the size cap came before the first update" if is_capped else "no change of the weights was seen"
    elif not scan.has_same_outputs:
        yield "they made no update, and put out nothing or different things"


def coverage(*sides: Side) -> str:
    """How many ops were refereed, the worst of them, and what the figures do not cover."""
    summaries = [(side, process.summary) for side in sides for process in side.processes]
    refereed = f"{sum(summary.refereed for _, summary in summaries):,} ops were refereed against float64"
    errors = [(share, op, side.name) for side, summary in summaries for op, share in summary.worst.items()]
    if (worst := max((error for error in errors if error[0] <= 1), default=None)) is not None:
        share, op, name = worst
        refereed += f", and the worst is `{op}`{f' on side {name}' * (len(sides) > 1)}, at {share:.0%} of its tolerance"
    parts = [refereed]
    if skipped := sum((Counter(summary.unrefereed) for _, summary in summaries), Counter[str]()):
        parts.append(f"float64 cannot judge {_named([op for op, _ in skipped.most_common()])}")
    if caps := [summary.fingerprinted_steps for _, summary in summaries if summary.fingerprinted_steps is not None]:
        parts.append(f"the size cap ended the fingerprints, but not the refereeing, at step {min(caps):,}")
    if any(summary.is_compiled for _, summary in summaries):
        parts.append("kernels that torch.compile generated were checked only through the first update or output")
    if any(side.settings.virtual_gpus for side in sides):
        parts.append("virtual GPUs compute on the CPU, so this says nothing about a GPU's arithmetic")
    return "; ".join(parts)


def _named(ops: list[str]) -> str:
    rest = f" and {len(ops) - MOST_NAMED} more" if len(ops) > MOST_NAMED else ""
    return ", ".join(f"`{op}`" for op in ops[:MOST_NAMED]) + rest


def recorded(side: Side) -> str:
    """Sum up one recording. That gives no verdict, as the other side may be just as inaccurate."""
    suspects = {process.place(miss.moment.place).op for process in side.processes for miss in process.summary.misses}
    parts = [f"recorded {side.steps:,} step{'s' * (side.steps != 1)} in {side.name}", coverage(side)]
    if suspects:
        parts.append(f"{_named(sorted(suspects))} looks wrong, which `torchsan compare` will settle")
    return "; ".join(parts)
