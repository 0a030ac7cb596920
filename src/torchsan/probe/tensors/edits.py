"""Which of the user's lines last changed a tensor. Only virtual GPUs see most such edits, and only ranks need them."""

from collections.abc import Iterable
from typing import Any

import torch

from torchsan.compat.internals import is_in_backward
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, caller, user_stack
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import storages_of
from torchsan.probe.values import tensors_among


class _Edits:
    exist = False


def note_edit(tensors: Iterable[Any]) -> None:
    """Note a change to the tensors, which may be in lists."""
    frame = None if is_in_backward() else caller()
    if frame is None or str(frame.f_globals.get("__name__")).startswith(("torch.optim.", "torch.nn.parallel.")):
        return
    stack, core.of_probe(_Edits).exist = user_stack(), True
    for tensor in tensors_among(tensors):
        for storage in storages_of(tensor):
            facts_of(storage).edited = stack


def take_edit(tensor: torch.Tensor | None) -> Stack:
    """Return the last edit, and forget it."""
    if tensor is None or not core.of_probe(_Edits).exist:
        return ()
    stacks = []
    for facts in map(facts_of, storages_of(tensor)):
        stacks.append(facts.edited)
        facts.edited = ()
    return stacks[0] if stacks else ()


def note_unfreezing(tensor: torch.Tensor) -> None:
    for storage in storages_of(tensor):
        facts_of(storage).unfrozen = user_stack()


def unfreezing_of(tensor: torch.Tensor) -> Stack:
    return facts_of(next(storages_of(tensor), None)).unfrozen
