"""One call of an operator, for the paths that are not taken by every call."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from torch import Tensor

from torchsan.compat.dispatcher import KeySet, Operator
from torchsan.probe.tensors.origins import CPU, origin_of
from torchsan.probe.values import tensors_among


class Operand(NamedTuple):
    tensor: Tensor
    name: str
    is_written: bool
    is_keyword_only: bool


class OperatorCall(NamedTuple):
    operator: Operator
    keys: KeySet
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.operator.compute(self.keys, *self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return tensors_among((*self.args, *self.kwargs.values()))

    def arguments(self) -> dict[str, Any]:
        return self.operator.bound(self.args, self.kwargs)

    def operands(self) -> list[Operand]:
        return [
            Operand(tensor, schema.name, bool(schema.alias_info and schema.alias_info.is_write), schema.kwarg_only)
            for schema, value in self.operator.named(self.args, self.kwargs)
            for tensor in tensors_among((value,))
        ]

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> Self:
        kwargs = {name: map_tensors(convert, value) for name, value in self.kwargs.items()}
        return type(self)(self.operator, self.keys, map_tensors(convert, self.args), kwargs)


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([convert(item) if type(item) is Tensor else map_tensors(convert, item) for item in value])
    return convert(value) if isinstance(value, Tensor) else value


def index_of(tensor: Tensor) -> int:
    """Return the index of the device that a tensor says it is on."""
    index = origin_of(tensor).device
    return CPU if index == CPU or tensor.is_meta else index
