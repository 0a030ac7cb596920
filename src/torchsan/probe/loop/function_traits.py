"""What the function mode and its tape have to know about a torch function before it is called."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from torchsan.compat.internals import TensorBase, schemas_named

VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
UNTAPED = {
    *("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "untyped_storage", "__len__"),
    *("_record_function_enter_new", "_record_function_exit"),
    *("backward", "_set_grad_enabled", "__deepcopy__", "__reduce_ex__", "share_memory_", "apply_", "map_", "map2_"),
}
ENTRIES = {"tensor", "as_tensor", "asarray", "new_tensor"}
READS = {"item", "__bool__", "__float__", "__format__", "__repr__"}
TESTS = {"isnan", "isinf", "isfinite"}
WRITING_OPERATORS = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod")}
LOSS_ENDINGS = ("loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")
"""How the names of torch's own losses end."""
CHANGE_NO_VALUE = {"requires_grad_", "detach_"}


class Traits(NamedTuple):
    name: str
    is_taped: bool = True
    is_plain: bool = False
    """The function is taped, and needs none of the special treatment below."""
    writes: bool = False
    """The function writes into its first argument."""
    is_method: bool = False
    is_random: bool = False
    is_entry: bool = False
    """The function brings in data from outside torch."""
    is_read: bool = False
    is_test: bool = False
    is_loss: bool = False
    native: Callable[..., Any] | None = None
    """The C method behind a replaced one. A mode is handed the replacement even where the C method was called."""


def traits_of(function: Any) -> Traits:
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        return _of_property(getattr(function.__self__, "__name__", ""), name)
    name = name.partition(".")[0]
    is_replaced = isinstance(function, FunctionType) and vars(torch.Tensor).get(name) is function
    native = getattr(TensorBase, name, None) if is_replaced else None
    if name in UNTAPED or getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return Traits(name, is_taped=False, native=native)
    is_method = hasattr(TensorBase, name) and not hasattr(torch, name)
    special = {
        "writes": name in WRITING_OPERATORS or (name[-1:] == "_" != name[-2:-1] and name not in CHANGE_NO_VALUE),
        "is_random": _draws(function, name),
        "is_entry": name in ENTRIES,
        "is_read": name in READS,
        "is_test": name in TESTS,
    }
    is_plain, is_loss = native is None and not any(special.values()), name.endswith(LOSS_ENDINGS)
    return Traits(name, is_plain=is_plain, is_method=is_method, is_loss=is_loss, native=native, **special)


def _of_property(name: str, access: str) -> Traits:
    if access == "__set__" and name in ("data", "grad", "requires_grad"):
        return Traits(name, writes=name != "requires_grad")
    is_view = access == "__get__" and name in VIEW_PROPERTIES
    return Traits(name, is_taped=is_view, is_plain=is_view)


def _draws(function: Any, name: str) -> bool:
    """Whether the function may draw random numbers. A Python function may if it names an operator that does."""
    called = function.__code__.co_names if isinstance(function, FunctionType) else ()
    return any(map(_is_random_operator, (name, *called)))


def _is_random_operator(name: str) -> bool:
    overloads = schemas_named(f"aten::{name}")
    packet = getattr(torch.ops.aten, name, None) if overloads and not name.startswith("__") else None
    return packet is not None and torch.Tag.nondeterministic_seeded in getattr(packet, packet.overloads()[0]).tags
