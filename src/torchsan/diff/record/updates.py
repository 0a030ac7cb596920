"""Mark what a step does to the weights, in a form that rounding cannot upset.

Adam turns a gradient that is all rounding into a full step. So each weight's change is multiplied by the size of its
gradient, and such elements count for nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.compat.internals import TensorBase
from torchsan.diff.record.fingerprints import MANY_SHADOWS, mark, readable
from torchsan.diff.reference.op_call import OpCall, tensors_of, widened
from torchsan.recordings import MarkKind, Part, Update

MARKED_STEPS = 100
MOST_PARTS = 32


class Before(NamedTuple):
    weight: Tensor
    value: Tensor
    gradient: Tensor


class Updates:
    """Records each step's change of the weights. Call its methods inside `Unobserved`."""

    def __init__(self) -> None:
        self._norms = WeakIdKeyDictionary()
        """Each weight's norm, as its last update left it."""
        self.forget()

    def forget(self) -> None:
        self._before: list[Before] = []
        self.weights: list[Tensor] = []
        self._written: dict[int, int] = {}
        self._mixes = self._searches = False

    def begin(
        self, weights: list[Tensor], step: int, scale: float = 1.0, gradients: Sequence[Tensor | None] = ()
    ) -> None:
        """Copy the weights, and their gradients divided by `scale`, before an update. The default is `.grad`."""
        self.forget()
        self.weights = weights
        if step >= MARKED_STEPS:
            return
        for weight, given in zip(weights, gradients or [weight.grad for weight in weights], strict=False):
            gradient = given.to_dense() if given is not None and given.is_sparse else given
            if gradient is not None and len(both := readable([weight, gradient])) == 2:
                value, gradient = (_copy(tensor) for tensor in both)
                self._before.append(Before(both[0], value, gradient if scale == 1 else widened(gradient) / scale))

    def note_search(self) -> None:
        """Note that the optimizer has asked for gradients again, as L-BFGS does."""
        self._searches = True

    def note_call(self, case: OpCall, returned: Any) -> None:
        """Note what one op of the update writes, and whether it mixes elements."""
        op = case.op
        for name in op.written:
            for tensor in readable(tensors_of(case.values.get(name))):
                self._written.setdefault(_address(tensor), len(self._written))
        if self._written or op.is_matmul:  # What comes before, such as the norm for clipping, is of the gradients.
            sizes = [result.numel() for result in case.results(returned) if result is not None]
            reduces = any(tensor.numel() > max(sizes, default=math.inf) for tensor in case.tensors())
            self._mixes |= reduces or op.is_matmul or op.factorises

    def finish(self, place: int, position: int, *, is_by_hand: bool) -> Update | None:
        before = self._before
        if is_by_hand:  # The graph's order of weights depends on the kernels, and the script's does not.
            written = [one for one in before if _address(one.weight) in self._written]
            before = sorted(written, key=lambda one: self._written[_address(one.weight)])
        before = [one for one in before if readable([one.weight]) and one.weight.shape == one.value.shape]
        length = math.ceil(len(before) / MOST_PARTS) or 1
        parts = [_part(before[start : start + length], place, position) for start in range(0, len(before), length)]
        return Update(parts, self._mixes, self._searches, self._reshaping(before)) if parts else None

    def _reshaping(self, before: list[Before]) -> float:
        known = [one for one in before if one.weight in self._norms]
        then = math.hypot(*(self._norms[one.weight] for one in known))
        now = math.hypot(*(_norm(one.value) for one in known))
        for one in before:
            self._norms[one.weight] = _norm(one.weight)
        return now / then - 1 if then and math.isfinite(now / then) else 0.0


def _part(group: list[Before], place: int, position: int) -> Part:
    noises = []

    def changes() -> Iterator[Tensor]:
        for weight, value, gradient in group:
            old, size = widened(value), widened(gradient).abs()
            noises.append(torch.finfo(value.dtype).eps * torch.linalg.vector_norm(old * size).item())
            yield (widened(weight) - old) * size

    gradient = mark(MarkKind.GRADIENTS, place, position, (one.gradient for one in group), MANY_SHADOWS)
    change = mark(MarkKind.WEIGHTS, place, position, changes(), MANY_SHADOWS)
    return Part(gradient, change, noise if math.isfinite(noise := math.hypot(*noises)) else 0.0)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(widened(tensor)).item())


def _copy(tensor: Tensor) -> Tensor:
    """Copy the tensor to the CPU, so that a GPU needs no room for it."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor)


def _address(tensor: Tensor) -> int:
    return int(TensorBase.untyped_storage(tensor).data_ptr())
