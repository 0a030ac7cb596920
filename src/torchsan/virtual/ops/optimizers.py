"""Group tensors by device for optimizers and gradient clipping. torch does so in C++, which sees only one."""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import C
from torchsan.probe.code.frames import caller
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import ANYWHERE, CPU, PLAIN_TYPES, UNKNOWN, common_place
from torchsan.probe.values import NO_TENSORS
from torchsan.virtual.api.gradients import are_at_home, bring_home
from torchsan.virtual.machine.devices import device_at
from torchsan.virtual.machine.thread_state import placed, state
from torchsan.virtual.ops import accesses
from torchsan.virtual.ops.computing import kernels_must_run
from torchsan.virtual.ops.mixing import place_of, refuse_mix

ROUND_DIFFERENTLY = ("asgd", "nadam", "radam")
"""Optimizers whose foreach form, CUDA's default, rounds differently. They use it only if it is asked for."""
APART = (
    "Tensors of the same index must be on the same device and the same dtype except `step` tensors that can be CPU "
    "and float32/64"
)
UNUSUAL = ("capturable", "differentiable", "fused")
UPDATES = {"torch.optim.adam": Adam, "torch.optim.sgd": SGD}


def _group(original: Callable[..., Any], lists: Sequence[Sequence[Tensor | None]], with_indices: bool = False) -> Any:
    if (
        state.target is not None  # `_update` has looked already.
        or not lists
        or any(tensor is None for tensor in lists[0])
        or {len(column) for column in lists} - {0, len(lists[0])}
    ):
        return original(lists, with_indices)  # It has the words for that.
    if (index := _only_gpu(lists)) is not None:
        return {(device_at(index), dtype): group for (_, dtype), group in original(lists, with_indices).items()}
    positions: dict[torch.device, list[int]] = {}
    for position, lead in enumerate(lists[0]):
        assert lead is not None
        _check_row(lead, [column[position] for column in lists[1:] if column])
        positions.setdefault(lead.device, []).append(position)
    groups = {}
    for device, chosen in positions.items():
        part = [[column[position] for position in chosen] if column else [] for column in lists]
        for (_, dtype), (grouped, indices) in original(part, with_indices).items():
            groups[device, dtype] = grouped, [chosen[index] for index in indices]
    return groups or original(lists, with_indices)


def _only_gpu(lists: Sequence[Sequence[Any]]) -> int | None:
    """Return the GPU that holds everything but the step counts, if one does. This runs in every step."""
    params = lists[0]
    if not params or not PLAIN_TYPES.issuperset(map(type, params)):
        return None
    shaped = (column for column in lists if column and (column[0] is None or column[0].dim() or not params[0].dim()))
    place = common_place(chain(*shaped))
    return place if place is not None and place >= 0 else None


def _leaving_gradients(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of torch's that only lists or drops gradients, without giving each its origin."""
    state.leaves_gradients = not kernels_must_run()
    try:
        return function(*args, **kwargs)
    finally:
        state.leaves_gradients = False


def _init_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """List a group's tensors. torch's own `step` takes them to `_update`, which sees to the gradients' origins."""
    if torch.compiler.is_compiling() or not (frame := caller()) or frame.f_globals.get("__name__") not in UPDATES:
        return original(*args, **kwargs)
    return _leaving_gradients(original, *args, **kwargs)


def _zero_grad(original: Callable[..., None], optimizer: Optimizer, /, set_to_none: bool = True) -> None:
    if set_to_none and not torch.compiler.is_compiling():
        _leaving_gradients(original, optimizer)
    else:
        original(optimizer, set_to_none)


def _update(original: Callable[..., None], /, *lists: Any, **options: Any) -> None:
    """Update without our kernels if all is on one GPU: Adam and SGD only write into what they are given."""
    if torch.compiler.is_compiling() or kernels_must_run() or len(lists) < 2 or set(map(type, lists)) != {list}:
        return original(*lists, **options)
    is_usual = NO_TENSORS.issuperset(map(type, options.values())) and not any(map(options.get, UNUSUAL))
    is_foreach = options.get("foreach") or (options.get("foreach") is options.get("fused") is None)
    if is_usual and is_foreach and _is_on_one_gpu(*lists) and not accesses.touches_watched(lists):
        with dispatcher.excluded(dispatcher.INNER):
            return placed(UNKNOWN, original, *lists, **options | {"foreach": True})
    bring_home(lists[0])
    return original(*lists, **options)


def _is_on_one_gpu(weights: Sequence[Tensor], gradients: Sequence[Tensor], *states: Sequence[Tensor]) -> bool:
    if are_at_home(weights, gradients):
        return _only_gpu([weights, *states]) is not None
    bring_home(weights)
    return _only_gpu([weights, gradients, *states]) is not None


def _check_row(lead: Tensor, others: Sequence[Tensor | None]) -> None:
    """Check one parameter's tensors. An fp32 CPU tensor passes for a step count, until an operator reads it."""
    home = place_of(lead)
    for tensor in others:
        if tensor is None or ANYWHERE in (home, place := place_of(tensor)) or place == home:
            continue
        if place != CPU or tensor.dtype not in (torch.float32, torch.float64):
            refuse_mix(APART, "the optimizer", [lead, tensor])


def install(patches: Patches) -> None:
    for name in ROUND_DIFFERENTLY:
        module = sys.modules[f"torch.optim.{name}"]
        patches.set(module, _default_to_fused_or_foreach=lambda *args, **kwargs: (False, False))
    for name, kind in UPDATES.items():
        patches.wrap(kind, "_init_group", _init_group)
        patches.wrap(sys.modules[name], kind.__name__.lower(), _update)
    patches.wrap(Optimizer, "zero_grad", _zero_grad)
    patches.wrap(C, "_group_tensors_by_device_and_dtype", _group)
