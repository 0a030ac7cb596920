"""Run a backward pass for its collectives alone."""

import torch
from torch.autograd.graph import Node

Gradients = tuple[torch.Tensor | None, ...]


def silenced(losses: torch.Tensor) -> torch.Tensor:
    """A loss of 0 whose gradients are all exactly 0. Multiplying by 0 would let a NaN through."""
    loss = losses.flatten()[:0].sum()
    pending = [loss.grad_fn] if loss.grad_fn else []
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        inner = {child for child, _ in node.next_functions if child is not None and child.next_functions}
        _silence_once(node)
        pending += inner - seen
        seen |= inner
    return loss


def _silence_once(node: Node) -> None:
    """Only once, because autocast shares a weight's cast with later batches."""

    def zeros(gradients: Gradients, _: Gradients) -> Gradients:
        handle.remove()
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)

    handle = node.register_hook(zeros)
