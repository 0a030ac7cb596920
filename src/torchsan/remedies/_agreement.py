"""One decision for all ranks."""

from typing import Literal, get_args

import torch
import torch.distributed as dist

from torchsan.remedies._ranks import Exchange, Ranks

Rule = Literal["any", "all", "rank0"]
RULES = get_args(Rule)


def agree(decision: bool | torch.Tensor | None, by: Rule, *, group: "dist.ProcessGroup | None" = None) -> bool:
    """Return the same answer on every rank: whether any rank, all ranks, or rank 0 decided `True`.

    Every rank of the group must call it. With `"rank0"`, what the other ranks pass is ignored.
    """
    ranks = Ranks(group, decision.device if isinstance(decision, torch.Tensor) else None)
    with Exchange(ranks, "rule", "vote") as exchange:
        if by not in RULES:
            raise ValueError(f"`by` must be one of {RULES}, not {by!r}")
        has_say = by != "rank0" or ranks.own == 0
        exchange.share(rule=RULES.index(by), vote=has_say and _as_bool(decision))
    if len(rules := {RULES[int(rule)] for rule in exchange["rule"]}) > 1:
        raise ValueError(f"every rank must pass the same `by`, but they passed {sorted(rules)}")
    return all(exchange["vote"]) if by == "all" else any(exchange["vote"])


def _as_bool(decision: object) -> bool:
    """Check and convert a decision. `bool(...)` would take a loss or a message for one."""
    value = decision.tolist() if hasattr(decision, "tolist") else decision
    while isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, bool):
        raise ValueError(f"the decision must be one bool, such as `loss > limit`, not {decision!r}")
    return value
