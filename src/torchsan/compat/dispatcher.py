"""Python kernels on dispatch keys that torch itself leaves unused."""

import _thread
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._decomp import decomposition_table

C: Any = torch._C
Key = Any
KeySet = Any
Kernel = Callable[..., Any]
Future = C.Future
raw_threads = _thread

INNER = C._parse_dispatch_key("Fake")
"""Below autograd: sees each operator that computes, after composite ones have been taken apart."""
OUTER = C._parse_dispatch_key("TESTING_ONLY_GenericMode")
"""Above autograd and autocast: sees a composite operator whole."""
AUTOCAST_CUDA, AUTOCAST_CPU, CPU, PYTHON = (
    getattr(C.DispatchKey, k) for k in ("AutocastCUDA", "AutocastCPU", "CPU", "Python")
)

BACKEND_SELECT = C.DispatchKey.BackendSelect

include: Callable[[Key, bool], None] = C._dispatch_tls_set_dispatch_key_included
"""Switch a key on or off, for this thread only."""
is_included: Callable[[Key], bool] = C._dispatch_tls_is_dispatch_key_included
keys_below: Callable[[Key], KeySet] = C._dispatch_keyset_full_after
below_autograd: Callable[[], AbstractContextManager[None]] = C._AutoDispatchBelowADInplaceOrView
"""Skip autograd altogether. Even under `no_grad` it takes a third of the time of a small view."""

_set_of = functools.cache(C.DispatchKeySet)


def keys_with(keys: KeySet, key: Key) -> KeySet:
    return keys | _set_of(key)


def excluded(key: Key) -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = C._ExcludeDispatchKeyGuard(_set_of(key))
    return guard


def operator_names() -> list[str]:
    """List every operator, such as "aten::add.Tensor"."""
    return list(C._dispatch_get_all_op_names())


def has_kernel(name: str, key: str) -> bool:
    return bool(C._dispatch_has_kernel_for_dispatch_key(name, key))


def runs_on_cpu(name: str) -> bool:
    """Whether the operator has a kernel for the CPU, or one for all devices."""
    return bool(C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU"))


def decompositions_without_cpu_kernel() -> dict[str, Callable[..., Any]]:
    """Return torch's Python forms of the `aten` operators that the CPU lacks, by name."""
    known = {operator.name(): function for operator, function in decomposition_table.items()}
    names = (name for name in operator_names() if name in known and name.startswith("aten::"))
    return {name: known[name] for name in names if not runs_on_cpu(name)}


def schema_of(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return C._dispatch_find_schema_or_throw(packet, overload).schema()


class Operator:
    """One overload. Most are never called, so everything but the name is looked up on first use."""

    def __init__(self, name: str) -> None:
        self.name = name
        qualified, _, self.overload = name.partition(".")
        self.namespace, _, self.packet = qualified.partition("::")

    @functools.cached_property
    def _op(self) -> Any:
        return getattr(getattr(getattr(torch.ops, self.namespace), self.packet), self.overload or "default")

    @functools.cached_property
    def arguments(self) -> list[Any]:
        return list(self._op._schema.arguments)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Every argument's name, in order, with its default or None."""
        return {argument.name: argument.default_value for argument in self.arguments}

    @functools.cached_property
    def tags(self) -> list[torch.Tag]:
        return list(self._op.tags)

    @functools.cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.tags

    @functools.cached_property
    def redispatch(self) -> Kernel:
        """The function that goes on dispatching. It takes the remaining keys, then the operator's arguments."""
        boxed: Kernel = self._op._handle.redispatch_boxed
        if not C._should_allow_numbers_as_tensors(self.packet):
            return boxed
        positions = [position for position, argument in enumerate(self.arguments) if str(argument.type) == "Tensor"]

        def redispatch(keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
            # The 1 of `x + 1` arrives as a Python number, which the boxed call does not take for a tensor.
            for value in args[: len(positions)]:
                if type(value) in (int, float, bool, complex):
                    return self(*args, **kwargs)
            return boxed(keys, *args, **kwargs)

        return redispatch if positions else boxed

    @functools.cached_property
    def compute(self) -> Kernel:
        """The function that produces the results. A subclass may put another in the place of `redispatch`."""
        return self.redispatch

    def call_python(self, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        """Redispatch to a tensor subclass or a mode. From the top, a call with a number would come back to us."""
        if not C._should_allow_numbers_as_tensors(self.packet):
            return self.redispatch(keys, *args, **kwargs)
        with C.DisableTorchFunction():
            return self._op._op_dk(PYTHON, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Dispatch from the top. `__torch_function__` has had its turn already."""
        with C.DisableTorchFunction():
            return self._op._op(*args, **kwargs)

    def with_numbers_as_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Restore the tensors that have reached Python as numbers, as a trace's constants do. None if none has."""
        if C._should_allow_numbers_as_tensors(self.packet):
            return None
        dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64}
        restored = tuple(
            torch.scalar_tensor(value, dtype=dtypes[type(value)], device="cpu")
            if type(value) in dtypes and str(argument.type) == "Tensor"
            else value
            for argument, value in zip(self.arguments, args, strict=False)
        )
        return restored if any(new is not old for new, old in zip(restored, args, strict=True)) else None

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
        """Each argument's schema, with its value."""
        yield from zip(self.arguments, args, strict=False)
        yield from ((argument, kwargs[argument.name]) for argument in self.arguments if argument.name in kwargs)

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by its name, defaults included."""
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs


class Registrations:
    """Kernels that stay registered until `close`. Each takes the dispatch keys, then the operator's arguments."""

    def __init__(self) -> None:
        self._libraries: dict[str, Any] = {}

    def pass_through_by_default(self) -> None:
        for key in "Fake", "TESTING_ONLY_GenericMode":
            self._libraries[key] = C._dispatch_library("IMPL", "_", key)
            self._libraries[key].fallback_fallthrough()

    def add(self, name: str, key: Key, kernel: Kernel) -> None:
        namespace, _, operator = name.partition("::")
        if namespace not in self._libraries:
            self._libraries[namespace] = C._dispatch_library("IMPL", namespace, "")
        self._libraries[namespace].impl(operator, key, kernel, True)

    def override(self, name: str, key: Key, kernel: Kernel) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.add(name, key, kernel)

    def close(self) -> None:
        while self._libraries:
            self._libraries.popitem()[1].reset()
