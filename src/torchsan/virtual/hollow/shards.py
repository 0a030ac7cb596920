"""Run Adam on DTensors' local shards. DTensor plans an operator on a list in time quadratic in its length."""

import sys
from collections.abc import Callable
from typing import Any

from torchsan.compat.internals import contents_of
from torchsan.probe.patches import Patches


def _update(original: Callable[..., None], /, *lists: Any, **options: Any) -> None:
    """Adam works element by element, so it allocates the same either way, and needs no collective."""
    layouts = [[getattr(tensor, "placements", None) for tensor in tensors] for tensors in lists[:2]]
    if layouts[0] == layouts[1] and all(layouts[0]):
        lists = tuple([(contents_of(tensor) or [tensor])[0] for tensor in tensors] for tensors in lists)
    original(*lists, **options)


def install(patches: Patches) -> None:
    for name in "_multi_tensor_adam", "_fused_adam":
        patches.wrap(sys.modules["torch.optim.adam"], name, _update)
