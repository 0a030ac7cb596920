"""Run a backward pass for its collectives alone."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.modules.module import register_module_forward_hook

from torchsan.remedies._graph import operations

Gradients = tuple[torch.Tensor | None, ...]


def times(gradients: Gradients, weight: float) -> Gradients:
    """Scale gradients. A weight of 0 gives exact zeros, where multiplying would let a NaN through."""
    return tuple(None if each is None else each * weight if weight else torch.zeros_like(each) for each in gradients)


class Silence:
    """Makes the gradients of chosen graphs exactly 0, except at nodes that they share with a graph that counts.

    Autocast, for one, shares the cast of a weight between batches.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters = list(parameters)
        self._spared: list[Node] = []
        self._hooks: dict[Node, ExitStack] = {}

    def mute(self, roots: list[Node]) -> None:
        for node in operations(roots, stop_at=operations(self._spared)) - self._hooks.keys():
            hooks = self._hooks[node] = ExitStack()
            hooks.enter_context(node.register_hook(lambda gradients, _: times(gradients, 0)))
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                self._mute_inner_pass(node, hooks)

    def spare(self, root: Node) -> None:
        self._spared.append(root)
        if self._hooks:
            for node in operations([root]) & self._hooks.keys():
                self._hooks.pop(node).close()

    def end(self) -> None:
        self._spared.clear()
        while self._hooks:
            self._hooks.popitem()[1].close()

    def _mute_inner_pass(self, node: Node, hooks: ExitStack) -> None:
        """Zero what reaches a parameter while the node runs. Reentrant checkpointing builds and runs a graph there."""
        inner = hooks.enter_context(ExitStack())
        leaves: set[Node] = set()

        def mute(parameters: Iterable[torch.Tensor]) -> None:
            for leaf in {get_gradient_edge(each).node for each in parameters if each.requires_grad} - leaves:
                leaves.add(leaf)
                inner.enter_context(leaf.register_prehook(lambda gradients: times(gradients, 0)))

        def after_call(module: nn.Module, *_: object) -> None:
            mute(module.parameters())  # Under FSDP, these are not the optimizer's.

        def begin(_: Gradients) -> None:
            inner.callback(leaves.clear)
            inner.enter_context(register_module_forward_hook(after_call))
            mute(self._parameters)

        hooks.enter_context(node.register_prehook(begin))
        hooks.enter_context(node.register_hook(lambda *_: inner.close()))
