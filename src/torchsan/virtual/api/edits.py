"""Changes to a parameter that no operator makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchsan.compat.internals import TensorBase
from torchsan.probe import core
from torchsan.probe.distributed import wrappers
from torchsan.probe.patches import Patches
from torchsan.probe.tensors import edits
from torchsan.probe.tensors.origins import ANYWHERE, PLAIN_TYPES, origin_of
from torchsan.virtual.api.gradients import leave_gradient_behind


def _set_data(parameter: Tensor, data: Tensor) -> None:
    leave_gradient_behind(parameter)
    if parameter.requires_grad and _changes_device(parameter, data):
        # A new device drops the parameter's autograd node, with its hooks. To C++, only a new dtype does.
        other_dtype = torch.float32 if parameter.dtype is torch.float64 else torch.float64
        TensorBase.data.__set__(parameter, data.new_empty(0, dtype=other_dtype))
        wrappers.note_move(parameter)
    TensorBase.data.__set__(parameter, data)
    if core.current.tracks_edits:
        edits.note_edit([parameter])


def _changes_device(parameter: Tensor, data: Tensor) -> bool:
    if not {type(parameter), type(data)} <= PLAIN_TYPES or not parameter.layout == data.layout == torch.strided:
        return False
    places = {origin_of(parameter).place, origin_of(data).place}
    return len(places) == 2 and ANYWHERE not in places and not (parameter.is_meta or data.is_meta or data.is_nested)


def _set_requires_grad(parameter: Tensor, requires_grad: bool) -> None:
    if core.current.tracks_edits and requires_grad and not parameter.requires_grad:
        edits.note_unfreezing(parameter)
    TensorBase.requires_grad.__set__(parameter, requires_grad)


def _requires_grad_(original: Callable[..., Any], parameter: Tensor, requires_grad: bool = True) -> Any:
    if core.current.tracks_edits and requires_grad and not parameter.requires_grad:
        edits.note_unfreezing(parameter)
    return original(parameter, requires_grad)


def install(patches: Patches) -> None:
    patches.set(
        nn.Parameter,
        data=property(TensorBase.data.__get__, _set_data),
        requires_grad=property(TensorBase.requires_grad.__get__, _set_requires_grad),
    )
    patches.wrap(nn.Parameter, "requires_grad_", _requires_grad_)
