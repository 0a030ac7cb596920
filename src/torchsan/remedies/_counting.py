"""Tell which entries of a tensor of losses belong in their mean."""

import ctypes
import re
from typing import Any

import torch

ELEMENTWISE = re.compile(r"(MseLoss|SmoothL1Loss|HuberLoss|SoftMarginLoss|BinaryCrossEntropy\w*|Abs|Pow)Backward")
"""The last operations of losses that have no notion of padding."""


def counted_losses(losses: torch.Tensor, where: torch.Tensor | None, rows: int) -> torch.Tensor:
    """Return the losses that count, in one dimension. Raise if some may be padding, which would thin out the mean."""
    if not isinstance(losses, torch.Tensor) or not losses.is_floating_point():
        raise ValueError("the losses must be one floating-point tensor; add up several, or call `mean` for each")
    if where is not None:
        if not isinstance(where, torch.Tensor) or where.dtype != torch.bool or where.shape != losses.shape:
            raise ValueError(f"`where` must be a tensor of bools with the shape of the losses, {list(losses.shape)}")
        return losses[where]
    if losses.shape[:1] != (rows,) or (losses.numel() != rows and not _is_unpadded(losses.grad_fn)):
        raise ValueError(
            f"expected a loss for each of the {rows} selected rows, but the shape is {list(losses.shape)}; compute "
            'it from what `select` returned, with `reduction="none"`. For several per row, say which count, as in '
            "`mean(losses, where=labels != -100)`, or average each row: `mean(losses.flatten(1).mean(1))`"
        )
    return losses.flatten()


def _is_unpadded(node: Any) -> bool:
    """Whether the operation that made the losses left no padding. Values cannot tell: a real loss may be 0."""
    while node is not None and "ViewBackward" in node.name():
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("NllLoss"):
        ignored = ctypes.c_int64(node._saved_ignore_index).value  # torch gives it without its sign.
        return not (node._saved_target == ignored).any()
    return node is not None and bool(ELEMENTWISE.match(node.name()))
