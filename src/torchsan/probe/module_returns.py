"""See what a module returns, after its call has written a GPU's values into CPU memory."""

import functools
from typing import Any

import torch
from torch import nn

from torchsan.probe import bus
from torchsan.probe.frames import hide_own_frames, user_stack
from torchsan.probe.happenings import ModuleReturn
from torchsan.probe.origins import Write, origin_of, set_origin
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in

_writes = 0


def note_write_from_gpu(target: torch.Tensor, source: int) -> None:
    global _writes
    origin = origin_of(target)
    if origin.write is None and origin.is_direct and not origin.names_device:
        set_origin(target, origin.noted(write=Write(user_stack(), source)))
        _writes += 1


def install(patches: Patches) -> None:
    original = nn.Module._call_impl

    @functools.wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        writes = _writes
        try:
            output = original(module, *args, **kwargs)
        except Exception as error:
            hide_own_frames(error)
            raise
        if writes != _writes:
            bus.publish(ModuleReturn(module, tensors_in((args, kwargs)), output))
        return output

    patches.set(nn.Module, _call_impl=call)
