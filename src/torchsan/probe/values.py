"""Look into what scripts hold: tensors in any nesting of containers, on whatever device."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from torchsan.compat.graphs import Node, node_of
from torchsan.compat.internals import tree_leaves

NUMBERS = frozenset({int, float, bool})
NO_TENSORS = NUMBERS | {type(None), str, torch.dtype}
"""For hot paths: asking `isinstance` about anything but a tensor is slow."""
MOST_AT_ONCE = 1 << 20
"""How many elements of a tensor to compute with at a time. The script may have no room for another of its size."""


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def tensors_among(arguments: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments. These nest in lists only, so it beats `tensors_in`."""
    found = []
    for value in arguments:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_among(value)
    return found


def tensors_given(arguments: Iterable[Any]) -> list[torch.Tensor]:
    """Like `tensors_among`, for the script's own values: it leaves out lists of numbers, and subclasses of list."""
    found = []
    for value in arguments:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif (type(value) is list or isinstance(value, tuple)) and value and type(value[-1]) not in NUMBERS:
            found += tensors_given(value)
    return found


def blocks_of(shape: Sequence[int], *, keeps_rows: bool = False) -> Iterator[tuple[slice, ...]]:
    """Yield the indices that cut a tensor into small views, in order. `keeps_rows` leaves the last dimension whole."""
    cut = shape[:-1] if keeps_rows else shape
    steps = (MOST_AT_ONCE // (math.prod(shape[dim + 1 :]) or 1) or 1 for dim in range(len(cut)))
    sides = ([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(cut, steps, strict=True))
    return itertools.product(*sides)


def by_blocks(reduce: Callable[..., torch.Tensor], *tensors: torch.Tensor, keeps_rows: bool = False) -> torch.Tensor:
    """Return, as one vector, what a reduction makes of each block of tensors that are of one shape and not empty.

    A list of the parts would lie between the blocks' temporaries, and keep malloc from using their memory again.
    """
    blocks, end = list(blocks_of(tensors[0].shape, keeps_rows=keeps_rows)), 0
    for block in blocks:
        part = reduce(*(each[block] for each in tensors)).flatten()
        if not end:
            results = part.repeat(len(blocks))
        results[end : end + len(part)] = part
        end += len(part)
    return results[:end]


def share_of(tensor: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    return by_blocks(lambda part: test(part).count_nonzero(), tensor).sum() / tensor.numel()


def has_nonzero(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, `any` first copies all the elements as booleans."""
    return by_blocks(torch.Tensor.any, tensor).any()


def walk(roots: Iterable[Node | None], enters: Callable[[Node], object] = bool) -> Iterator[Node]:
    """Yield, once each, the nodes that the roots lead to. One that `enters` refuses is left out, with what it hides."""
    waiting, seen = list(roots), set[Node]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and enters(node):
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def nodes_of(outputs: Iterable[torch.Tensor]) -> list[Any]:
    """Return the nodes that a backward pass from these outputs runs."""
    return list(walk(map(node_of, outputs)))


def leaves_of(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that a backward pass from these outputs gives gradients to."""
    return [node.variable for node in nodes_of(outputs) if node.name().endswith("AccumulateGrad")]


def same_values(one: Any, other: Any) -> bool:
    """Whether two nested values are equal. A moved or cast copy of a tensor counts as equal."""
    ones, others = tree_leaves(one), tree_leaves(other)
    return len(ones) == len(others) and all(map(_same_leaf, ones, others))


def same_shapes(one: Any, other: Any) -> bool:
    ones, others = ([getattr(leaf, "shape", None) for leaf in tree_leaves(value)] for value in (one, other))
    return ones == others


def _same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if one.shape != other.shape or not one.layout == other.layout == torch.strided:
            return one.shape == other.shape
        cast = one.detach().cpu().to(other.dtype)
        return torch.allclose(cast, other.detach().cpu(), rtol=0, atol=0, equal_nan=True)
    if isinstance(one, int | float | str) and isinstance(other, int | float | str):
        return one == other
    return one is other
