"""What a comparison covered, and both loss curves."""

from collections import Counter
from collections.abc import Iterator

from torchsan.diff.compare.sides import Side, pairs
from torchsan.findings import Chart, Series

MOST_NAMED = 4


def loss_chart(a: Side, b: Side) -> Iterator[Chart]:
    for one, other in pairs(a, b):
        ours, theirs = dict(one.summary.losses), dict(other.summary.losses)
        if steps := sorted(ours.keys() & theirs.keys()):
            series = [Series(str(side), [losses[step] for step in steps]) for side, losses in ((a, ours), (b, theirs))]
            title = "loss" if one.summary.rank is None else f"loss on rank {one.summary.rank}"
            yield Chart(title, "step", list(map(str, steps)), series)
            return


def agreement(a: Side, b: Side, shared: list[str], *, has_own_draws: bool) -> str:
    steps = min(a.steps, b.steps)
    extent = f"{steps:,} step{'s' * (steps != 1)}" if steps else "a run with no training step"
    parts = [f"{a} and {b} agree to rounding in {extent}", coverage(a, b)]
    if shared:
        parts.append(f"both are equally far from float64 in {_named(shared)}")
    if has_own_draws:
        parts.append("their losses were not compared, as they could not be given the same random draws")
    return "; ".join(parts)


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
        parts.append("kernels that torch.compile generated were checked only through the first loss and gradients")
    if any(side.settings.virtual_gpus for side in sides):
        parts.append("virtual GPUs compute on the CPU, so this says nothing about a GPU's arithmetic")
    return "; ".join(parts)


def _named(ops: list[str]) -> str:
    rest = f" and {len(ops) - MOST_NAMED} more" if len(ops) > MOST_NAMED else ""
    return ", ".join(f"`{op}`" for op in ops[:MOST_NAMED]) + rest


def recorded(side: Side) -> str:
    """One recording gives no verdict, as the other side may be just as inaccurate."""
    suspects = {process.place(miss.moment.place).op for process in side.processes for miss in process.summary.misses}
    parts = [f"recorded {side.steps:,} step{'s' * (side.steps != 1)} in {side.name}", coverage(side)]
    if suspects:
        parts.append(f"{_named(sorted(suspects))} looks wrong, which `torchsan compare` will settle")
    return "; ".join(parts)
