"""The multi-label margin loss without its CUDA kernel, whose backward pass has a race."""

import math
from typing import Literal

import torch


def multilabel_margin_loss(
    input: torch.Tensor, target: torch.Tensor, *, reduction: Literal["mean", "sum", "none"] = "mean"
) -> torch.Tensor:
    """Equal to `torch.nn.functional.multilabel_margin_loss` in value and gradient. Memory is linear in the input."""
    _check(input, target, reduction)
    if torch.amp.is_autocast_available(input.device.type) and torch.is_autocast_enabled(input.device.type):
        input = input.to(torch.promote_types(input.dtype, torch.float32))
    scores: torch.Tensor = torch.atleast_2d(input)
    as_label, as_rival = _pairs_within_margin(scores.detach(), torch.atleast_2d(target))
    # Each pair adds `1 - label + rival`. Summed apart, those terms are large and cancel, so they need the precision.
    wide = scores.to(torch.float32 if input.device.type == "mps" else torch.float64)
    paired = wide.where(as_label + as_rival > 0, 0)  # Any other score may be infinite.
    losses = (as_label + (as_rival - as_label) * paired).sum(1) / scores.shape[1]
    if reduction == "none":
        return losses.reshape(input.shape[:-1]).to(input.dtype)
    return (losses.mean() if reduction == "mean" else losses.sum()).to(input.dtype)


def _pairs_within_margin(scores: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each score, in how many pairs it is the label, and in how many the rival. Sorting spares us forming them."""
    is_listed = (target < 0).cumsum(1) == 0
    labels = target.clamp(min=0)
    mentions = torch.zeros_like(labels).scatter_add_(1, labels, is_listed.long())
    # A rival counts if it is above a label's bar. As in torch, a NaN is in no pair.
    bars = (scores - 1).masked_fill(scores.isnan(), math.inf).contiguous()
    rivals = scores.masked_fill(scores.isnan() | (mentions > 0), -math.inf).contiguous()
    listed_bars = bars.gather(1, labels).masked_fill(~is_listed, math.inf).contiguous()
    rivals_above = scores.shape[1] - torch.searchsorted(rivals.sort().values, bars, right=True)
    return mentions * rivals_above, torch.searchsorted(listed_bars.sort().values, rivals)


def _check(input: torch.Tensor, target: torch.Tensor, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"`reduction` must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not input.is_floating_point() or target.dtype != torch.int64:
        raise ValueError(f"expected floating-point scores and int64 labels, not {input.dtype} and {target.dtype}")
    shape = torch.atleast_1d(input).shape
    if len(shape) > 2 or not shape[-1] or torch.atleast_1d(target).shape != shape:
        raise ValueError(
            "scores and labels must have one shape, [classes] or [batch, classes], with the labels padded by -1, "
            f"but they have {list(input.shape)} and {list(target.shape)}"
        )
    if len(strays := target[(target < -1) | (target >= shape[-1])]):
        raise ValueError(f"label {int(strays[0])} is out of range for {shape[-1]} classes")
