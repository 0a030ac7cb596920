"""Walk an autograd graph, and keep `torch.compile` from fusing the nodes that we hook."""

from collections.abc import Callable, Container, Iterable
from typing import TypeVar, cast

import torch
from torch.autograd.graph import Node

Function = TypeVar("Function", bound=Callable[..., object])


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, which has no types."""
    return cast(Function, torch.compiler.disable(function))


def inputs_of(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def operations(roots: Iterable[Node], stop_at: Container[Node] = ()) -> set[Node]:
    """The nodes that a backward pass from the roots runs, without the leaves. It does not enter `stop_at`."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen and node not in stop_at and (children := inputs_of(node)):
            seen.add(node)
            pending += children
    return seen
