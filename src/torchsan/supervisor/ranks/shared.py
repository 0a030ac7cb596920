"""Compare what ranks should share besides their trained weights: frozen modules, a split, and their shards' scale."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torchsan.findings import Finding, Rule
from torchsan.findings.rules import replica as rules
from torchsan.runlog.ranks import Shared
from torchsan.supervisor.ranks.model import Group, Rank
from torchsan.supervisor.ranks.wording import marked

ROUNDING = 0.03
"""By how much equal factors can seem to differ, when they come from norms in bfloat16."""


class Side(NamedTuple):
    rank: Rank
    record: Shared

    def finding(self, rule: Rule, message: str, cause: str, symptom: str, fix: str) -> Finding:
        shown = marked(self.rank.stacks[self.record.symptom], symptom)
        return Finding(rule, message, marked(self.rank.stacks[self.record.cause], cause) or shown, fix, symptom=shown)


class SharedValues:
    def __init__(self) -> None:
        self.found: dict[str, Finding] = {}
        """The first finding on each topic."""
        self._first: dict[tuple[Group, str, str], Side] = {}

    def take(self, rank: Rank, record: Shared) -> None:
        if record.topic in COMPARISONS and record.topic not in self.found:
            side = Side(rank, record)
            first = self._first.setdefault((rank.groups[record.group], record.topic, record.name), side)
            one, other = sorted((first, side), key=lambda each: each.rank.number)
            if first.rank is not rank and (found := COMPARISONS[record.topic](one, other)):
                self.found[record.topic] = replace(found, ranks=[one.rank.number, other.rank.number])


def _split(one: Side, other: Side) -> Finding | None:
    if one.record.values == other.record.values:
        return None
    return one.finding(
        rules.SPLIT_DIFFERS,
        "the ranks divide different subsets of the data, so each trains on samples that another holds out",
        "chooses other samples on each rank",
        "its sampler takes the dataset to be the same on all ranks",
        "draw the split from one seed on all ranks, as with `generator=torch.Generator().manual_seed(0)`",
    )


def _frozen(one: Side, other: Side) -> Finding | None:
    ours, theirs = one.record.values, other.record.values
    sizes = {path: ours[path][0] for path in ours if path in theirs}
    differing = [path for path in sizes if ours[path][1] != theirs[path][1] and ours[path][2] != theirs[path][2]]
    # A pretrained model may have a random head that nobody uses.
    if not differing or 2 * sum(map(sizes.__getitem__, differing)) < sum(sizes.values()):
        return None
    more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
    return one.finding(
        rules.FROZEN_WEIGHTS_DIFFER,
        f"`{one.record.name.partition(':')[0]}` is not trained, and each rank has its own `{differing[0]}`{more}",
        "nothing makes its weights equal on all ranks",
        "gives one input another result on each rank",
        "build or load it in the same way on every rank, with one seed, or broadcast its `state_dict()` from rank 0",
    )


def _scaling(one: Side, other: Side) -> Finding | None:
    for position, ours in one.record.values.items():
        if not math.isclose(ours, theirs := other.record.values.get(position, ours), rel_tol=ROUNDING):
            found = (one if one.rank.stacks[one.record.cause] else other).finding(
                rules.SHARDS_SCALED_DIFFERENTLY,
                f"rank {one.rank.number} scales its shard of a gradient by {ours:.3f}, and rank {other.rank.number} "
                f"by {theirs:.3f}",
                "scales by what this rank alone can see",
                "steps in another direction than the gradient's",
                "clip with FSDP's own `model.clip_grad_norm_`, or all-reduce the norm or count before scaling by it",
            )
            return replace(found, step=int(one.record.name))
    return None


COMPARISONS: dict[str, Callable[[Side, Side], Finding | None]] = {
    "split": _split,
    "frozen": _frozen,
    "scaling": _scaling,
}
