"""Optimizers and gradient clipping group their tensors by device in C++, which sees only one."""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from torchsan.probe.origins import ANYWHERE, CPU, common_place, origin_of
from torchsan.probe.patches import Patches
from torchsan.virtual.devices import device_at
from torchsan.virtual.mixing import place_of, refuse_mix

ROUND_DIFFERENTLY = ("asgd", "nadam", "radam")
"""Their foreach form, the default on CUDA, uses other formulas. Unless it is asked for, results stay the CPU's."""
APART = (
    "Tensors of the same index must be on the same device and the same dtype except `step` tensors that can be CPU "
    "and float32/64"
)


def _group(original: Callable[..., Any], lists: Sequence[Sequence[Tensor | None]], with_indices: bool = False) -> Any:
    if (
        not lists
        or any(tensor is None for tensor in lists[0])
        or {len(column) for column in lists} - {0, len(lists[0])}
    ):
        return original(lists, with_indices)  # It has the words for that.
    if (device := _only_device(lists)) is not None:
        return {(device, dtype): group for (_, dtype), group in original(lists, with_indices).items()}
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


def _only_device(lists: Sequence[Sequence[Any]]) -> torch.device | None:
    """The usual case, in every step: all is on one device, but for the step counts."""
    columns = (column for column in lists[1:] if column and (column[0] is None or column[0].dim()))
    if (place := common_place(chain(lists[0], *columns))) is not None and place >= 0:
        return device_at(place)
    devices = {origin_of(tensor).device for column in lists for tensor in column if tensor is not None and tensor.dim()}
    devices.update(origin_of(tensor).device for tensor in lists[0])
    return device_at(index) if len(devices) == 1 and (index := devices.pop()) != CPU else None


def _check_row(lead: Tensor, others: Sequence[Tensor | None]) -> None:
    """Any fp32 CPU tensor passes for a step count here, and is refused by the first operator that reads it."""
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
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group)
