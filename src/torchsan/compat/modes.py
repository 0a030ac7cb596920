"""Private torch API for the stack of function modes, and for the numbering of autograd's nodes."""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

C: Any = torch._C
mode_count: Callable[[], int] = C._len_torch_function_stack
mode_at: Callable[[int], Any] = C._get_function_stack_at
push_mode: Callable[[Any], None] = C._push_on_torch_function_stack
pop_mode: Callable[[], Any] = C._pop_torch_function_stack
with_torch_function: Any = C._EnableTorchFunction
dispatch_mode_count: Callable[[], int] = C._len_torch_dispatch_stack
is_any_autocast_enabled: Callable[[], bool] = C._is_any_autocast_enabled
CASTS_FOLLOW_GRAD_MODE = torch.__version__ < "2.11"
"""Whether autocast keeps a cast that it made without a graph, and so cuts the weight off for the rest of the block."""
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
running_node: Callable[[], Any] = C._current_autograd_node
MODE_DISPATCH_CODE: CodeType = torch.overrides.handle_torch_function.__code__
GLOBAL_MODULE_HOOKS: list[dict[Any, Any]] = [
    getattr(torch.nn.modules.module, f"_global_{name}_hooks")
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return bool(forward_ad._current_level >= 0)


def remove_modes(kind: type) -> None:
    for mode in reversed([pop_mode() for _ in range(mode_count())]):
        if not isinstance(mode, kind):
            push_mode(mode)


@contextlib.contextmanager
def without_modes(kind: type) -> Iterator[None]:
    modes = [mode_at(position) for position in range(mode_count())]
    remove_modes(kind)
    try:
        yield
    finally:
        remove_modes(object)
        for mode in modes:
            push_mode(mode)


@contextlib.contextmanager
def only_default_device() -> Iterator[None]:
    """Suspend every function mode but that of `torch.set_default_device`."""
    kept = [mode for mode in map(mode_at, range(mode_count())) if isinstance(mode, DeviceContext)]
    with without_modes(object):
        for mode in kept:
            push_mode(mode)
        yield


def has_hooks(state: dict[str, Any]) -> Any:
    """Whether the module with this `__dict__` has a forward or backward hook."""
    return (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )
