"""Which of the user's lines last changed a tensor. Only virtual GPUs see most such edits, and only ranks need them."""

from collections.abc import Iterable

import torch

from torchsan.compat.internals import is_in_backward
from torchsan.probe.code.frames import Stack, caller, user_stack
from torchsan.probe.tensors.origins import storages_of


def note_edit(tensors: Iterable[torch.Tensor]) -> None:
    frame = None if is_in_backward() else caller()
    if frame is None or str(frame.f_globals.get("__name__")).startswith("torch.optim."):
        return
    stack = user_stack()
    for tensor in tensors:
        for storage in storages_of(tensor):
            storage._edited = stack


def take_edit(tensor: torch.Tensor) -> Stack:
    """The last edit since this was last asked."""
    stacks = [vars(storage).pop("_edited", ()) for storage in storages_of(tensor)]
    return stacks[0] if stacks else ()


def note_unfreezing(tensor: torch.Tensor) -> None:
    for storage in storages_of(tensor):
        storage._unfrozen = user_stack()


def unfreezing_of(tensor: torch.Tensor) -> Stack:
    return getattr(next(storages_of(tensor), None), "_unfrozen", ())
