"""Watch for NaN and exploding scale. Read `watch`, then `tape.recorder`, `nan.search` and `nan.replay`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.internals import pickling_helpers
from torchsan.numeric import inputs
from torchsan.numeric.listener import NumericListener
from torchsan.numeric.nan import batches
from torchsan.numeric.tape import module_calls
from torchsan.probe import bus, core
from torchsan.probe.loop.function_mode import unwatched
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    bus.attach(NumericListener)
    for part in module_calls, batches, inputs:
        part.install(patches)
    patches.wrap(pickling_helpers, "_rebuild_tensor", _unpickle)
    patches.wrap(torch.utils, "swap_tensors", _swap_tensors)


def _swap_tensors(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Drop our weak references first: `swap_tensors` refuses a tensor that has one."""
    core.of_episode(NumericListener).forget()
    unwatched(original, *args, **kwargs)


def _unpickle(original: Callable[..., Tensor], /, *args: Any) -> Tensor:
    """Note the tensor as coming from outside. Unpickling hands it memory in a way that no mode sees."""
    tensor = unwatched(original, *args)
    inputs.note_if_from_outside(tensor, ())
    return tensor
