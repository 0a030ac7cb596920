"""Observe the calls of modules. This is the one wrapper of `Module.__call__`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchsan.compat.compiler import frame_callback
from torchsan.compat.internals import has_parts, is_in_backward
from torchsan.probe import bus, core
from torchsan.probe.code.frames import USER, hide_own_frames, owner_of, user_stack
from torchsan.probe.events.loop import InferenceCall, ModelCall, ModelFailed, ModelReturned, Wrote
from torchsan.probe.events.program import ModuleReturn
from torchsan.probe.guard import Original, contained
from torchsan.probe.loop.calls import tell
from torchsan.probe.loop.progress import Progress, is_hidden, thread
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import Write, origin_of, set_origin
from torchsan.probe.values import tensors_in


def install(patches: Patches) -> None:
    stock = nn.Module.__call__

    # Not `patches.wrap`: the profiler reads `self` from the frames of `Module.__call__`, and crashes without it.
    @functools.wraps(stock)
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or thread.skips_modules or frame_callback() is not None:
            return stock(self, *args, **kwargs)
        probe = core.current
        writes = probe.writes_from_gpu
        is_part = thread.is_in_whole_call and (thread.is_in_users_call or not _is_called_by_user())
        # A checkpoint computes its modules again.
        if is_part or (probe.episode.is_steady and is_in_backward() and not vars(self).get("inplace")):
            output = stock(self, *args, **kwargs)
            if writes != probe.writes_from_gpu:
                _publish_return(self, args, kwargs, output)
            return output
        original = Original(stock)
        try:
            is_users = not thread.is_in_users_call and _is_called_by_user()
            if is_users or not thread.is_in_model:
                output = _call_model(original, self, args, kwargs, is_users)
            else:
                output = probe.surround_module(original, self, args, kwargs)
            if args and output is args[0] and vars(self).get("inplace"):
                bus.publish(Wrote(output, self))
            if probe.episode.calls_to_tell or probe.episode.pace:
                tell(type(self).__name__, args, kwargs, output, module=self)
            if writes != probe.writes_from_gpu:
                _publish_return(self, args, kwargs, output)
            return output
        except BaseException as error:
            if not original.holds_back(error):
                hide_own_frames(error)
                raise
        return original.finish(self, *args, **kwargs)

    patches.set(nn.Module, __call__=call)


def _is_called_by_user() -> bool:
    caller = sys._getframe(1).f_back
    return caller is not None and owner_of(caller.f_code.co_filename) is USER


@contained
def _publish_return(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    returned = ModuleReturn(module, tensors_in((args, kwargs)), output)
    returned.scene.modules.insert(0, module)  # Its own frames have ended.
    bus.publish(returned)


def _call_model(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, is_users: bool) -> Any:
    was_in_model, call, wake = thread.is_in_model, None, None
    if not (thread.is_loading or is_in_backward() or bus.is_muted() or is_hidden()):
        has_grad, progress = torch.is_grad_enabled(), core.current.episode.state[Progress]
        if is_model := has_parts(module):
            progress.note_call(module, args, has_grad)
        kind = ModelCall if has_grad and module.training else InferenceCall
        if bus.is_heard(kind) or bus.is_heard(ModelReturned):
            bus.publish(call := kind(module, args, kwargs, not was_in_model, is_users))
        wake = progress.rest_in_inference() if is_model and kind is InferenceCall else None
    thread.is_in_model, thread.is_in_users_call = True, is_users
    try:
        output = core.current.surround_module(original, module, args, kwargs)
    except Exception:
        if call:
            bus.publish(ModelFailed(call))
        raise
    finally:
        thread.is_in_model, thread.is_in_users_call = was_in_model, False
        if wake:
            wake()
    if call:
        bus.publish(ModelReturned(call, output))
    return output


def note_write_from_gpu(target: torch.Tensor, source: int) -> None:
    """Mark CPU memory that has been filled from a GPU, so that the running modules' results are looked at."""
    origin = origin_of(target)
    if origin.write is None and origin.is_direct and not origin.names_device and bus.is_heard(ModuleReturn):
        set_origin(target, origin.noted(write=Write(user_stack(), source)))
        core.current.writes_from_gpu += 1
