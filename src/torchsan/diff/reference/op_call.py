"""One call of an op, and its twin in float64 on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan.compat.interception import is_on_real_gpu
from torchsan.compat.internals import TensorBase
from torchsan.diff.reference.float64_kernels import FLOAT64_KERNELS
from torchsan.diff.reference.ops import Op
from torchsan.probe.tensors.origins import PLAIN_TYPES
from torchsan.probe.values import NO_TENSORS

Values = dict[str, Any]
CPU = torch.device("cpu")
BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
LARGE_TABLE = 1 << 18


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def tensors_of(value: Any) -> list[Tensor]:
    kind = type(value)
    if kind in NO_TENSORS:
        return []
    if kind is list or kind is tuple:
        return [item for item in value if type(item) not in NO_TENSORS and isinstance(item, Tensor)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [function(item) if isinstance(item, Tensor) else item for item in value]
    return value


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def widened(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """The same values, on the CPU and in the widest dtype of their kind."""
    if tensor.dtype is torch.float32:
        return (tensor if tensor.is_cpu else on_cpu(tensor)).double()
    # A subclass, such as a lazy module's parameter, is left behind by a copy.
    wide: Tensor = TensorBase.to(on_cpu(tensor), wide_dtype(tensor.dtype), copy=copy or type(tensor) not in PLAIN_TYPES)
    return wide


def on_cpu(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU. A virtual GPU's memory is there already."""
    return tensor.to(CPU) if is_on_real_gpu(tensor) else tensor


def flattened(tensor: Tensor) -> Tensor:
    """Flatten the tensor in the order of its memory, which takes no copy unless there are gaps."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).reshape(-1)


def laid_out_like(values: Tensor, model: Tensor) -> Tensor:
    """A copy with the model's dtype, device and kind of layout: its order of dimensions, its gaps and its repeats."""
    strides, span, dense = [0] * model.dim(), 1, 1
    for dim in sorted(range(model.dim()), key=model.stride):
        if model.stride(dim) == 0 and model.size(dim) > 1:
            continue
        span += model.stride(dim) > dense and model.size(dim) > 1
        strides[dim], span = span, span * max(values.size(dim), 1)
        dense = max(dense, model.stride(dim) * model.size(dim)) if model.size(dim) > 1 else dense
    memory = torch.zeros(span, dtype=model.dtype, device=model.device if is_on_real_gpu(model) else CPU)
    once = tuple(slice(None if stride else 1) for stride in strides)
    memory.as_strided(values[once].shape, strides).copy_(values[once])
    return memory.as_strided(values.shape, strides)


class OpCall(NamedTuple):
    op: Op
    values: Values

    def tensors(self) -> list[Tensor]:
        """Return the tensors that the op reads."""
        unread = self.op.unread
        return [tensor for name, value in self.values.items() if name not in unread for tensor in tensors_of(value)]

    def mapped(self, function: Callable[[Tensor], Any]) -> "OpCall":
        return OpCall(self.op, {name: map_tensors(function, value) for name, value in self.values.items()})

    def results(self, returned: Any) -> list[Tensor | None]:
        """The arguments that were written to, then whatever else was returned."""
        if type(returned) is Tensor and not self.op.written:
            return [returned]
        written = [tensor for name in self.op.written for tensor in tensors_of(self.values.get(name))]
        found: list[Tensor | None] = [*written]
        for value in returned if isinstance(returned, list | tuple) else [returned]:
            tensors = tensors_of(value)
            found += [tensor for tensor in tensors if not _is_among(tensor, written)] if tensors else [None]
        return found

    def evaluate(self) -> list[Tensor | None]:
        """Run the call and return its results, leaving the arguments as they are."""
        case = self.with_fresh_targets(Tensor.clone)
        return case.results(self.op.run(case.values))

    def with_fresh_targets(
        self, copy: Callable[[Tensor], Tensor] = lambda tensor: laid_out_like(tensor, tensor)
    ) -> "OpCall":
        copies = {name: map_tensors(copy, self.values[name]) for name in self.op.written if name in self.values}
        return OpCall(self.op, self.values | copies) if copies else self

    def as_it_was(self, wide: "OpCall") -> "OpCall":
        """This call with the values that were widened before it ran."""
        values = dict(self.values)
        for name, value in self.values.items():
            if isinstance(value, Tensor):
                values[name] = laid_out_like(wide.values[name], value)
            elif tensors_of(value):
                pairs = zip(wide.values[name], value, strict=True)
                values[name] = [old if now is None else laid_out_like(old, now) for old, now in pairs]
        return OpCall(self.op, values)

    def reference(self) -> list[Tensor | None]:
        """Compute the results of a widened call. None stands for a result that has no counterpart."""
        if twin := FLOAT64_KERNELS.get(self.op.packet):
            return twin(self.values)
        if table := self.large_table:  # Selecting bits spares a float64 copy of a whole data set in every step.
            source = self.values[table]
            selected = self.op.run(self.values | {table: source.view(BITS[source.element_size()])})
            return [widened(selected.view(source.dtype))]
        return self.evaluate()

    @property
    def large_table(self) -> str | None:
        """The name of a large argument from which the op only picks elements."""
        if not self.op.selects or self.op.written:
            return None
        source = self.values[self.op.names[0]]
        return self.op.names[0] if source.numel() > LARGE_TABLE and source.element_size() in BITS else None

    def widened(self) -> "OpCall":
        """Return the call in float64 on the CPU. Take it before the op runs, which may write to its arguments."""
        values, table, is_changed = {}, self.large_table, bool(self.op.written)
        for name, value in self.values.items():
            if type(value) in NO_TENSORS:
                value = False if name in ("half_to_float", "non_blocking", "pin_memory") else value
            elif name == table:
                value = on_cpu(value)
            elif isinstance(value, Tensor):
                value = widened(value, copy=is_changed)
            elif type(value) is list:
                value = map_tensors(lambda tensor: widened(tensor, copy=True), value)
            elif isinstance(value, torch.dtype):
                value = wide_dtype(value)
            elif isinstance(value, torch.device):
                value = CPU
            values[name] = value
        return OpCall(self.op, values)


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)
