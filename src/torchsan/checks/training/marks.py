"""Follow values from call to call, without keeping them alive."""

import inspect
import weakref
from collections.abc import Iterable
from typing import Generic, TypeVar

from torch import Tensor, nn

from torchsan.probe.code.frames import Owner, Site, caller, owner_of
from torchsan.probe.events.loop import Traced
from torchsan.probe.values import tensors_given

T = TypeVar("T")
FIRST_SWEEP = 4096
FUNCTIONS_IN_PYTHON = nn.functional.__file__, inspect.getfile(Tensor)
TAKE_ONLY_THE_SHAPE = ("new_", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")


class Marks(Generic[T]):
    def __init__(self) -> None:
        self._marks: dict[int, tuple[weakref.ref[Tensor], frozenset[T]]] = {}
        self._sweep_at = FIRST_SWEEP

    def of(self, tensors: Iterable[Tensor]) -> frozenset[T]:
        found: frozenset[T] = frozenset()
        for tensor in tensors if self._marks else ():
            if (entry := self._marks.get(id(tensor))) and entry[0]() is tensor:
                found |= entry[1]
        return found

    def put(self, value: object, marks: Iterable[T]) -> None:
        if not (given := frozenset(marks)):
            return
        if len(self._marks) > self._sweep_at:
            self._marks = {key: entry for key, entry in self._marks.items() if entry[0]() is not None}
            self._sweep_at = max(FIRST_SWEEP, 2 * len(self._marks))  # A script may keep any number of them.
        for tensor in tensors_given([value]):
            if not isinstance(tensor, nn.Parameter):  # `swap_tensors` refuses one that has a weak reference.
                self._marks[id(tensor)] = weakref.ref(tensor), given

    def drop(self, tensor: object) -> None:
        self._marks.pop(id(tensor), None)

    def pass_on(self, call: Traced) -> None:
        """Give a call's results the marks of its operands."""
        if computes(call):
            self.put(call.result, self.of(call.operands))


def computes(call: Traced) -> bool:
    """Whether the call makes its result from its operands' values, with no call inside it that was published."""
    if call.module is not None:
        return type(call.module).__module__.startswith("torch.")
    return not call.name.startswith(TAKE_ONLY_THE_SHAPE) or call.name == "new_tensor"


def direct_caller() -> Site | None:
    """Return the site of the call that is being published, if the user's own code made it."""
    frame = caller()
    while frame is not None and frame.f_code.co_filename in FUNCTIONS_IN_PYTHON:
        frame = frame.f_back
    is_users = frame is not None and owner_of(frame.f_code.co_filename) is Owner.USER
    return Site(frame.f_code, frame.f_lasti) if frame is not None and is_users else None


def operation_of(call: Traced) -> str:
    """Return "add" for `add`, `add_`, `__iadd__`, `__radd__` and `_foreach_add_`."""
    name = call.name.removeprefix("_foreach").strip("_")
    return name[1:] if name[1:] in ("add", "sub", "mul", "div", "truediv", "pow") else name
