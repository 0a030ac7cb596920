"""The few places on a rank's way that tell, after a fault, which branch it took: batches, model calls, backward."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import dataloader

from torchsan.probe.distributed import rank
from torchsan.probe.frames import Owner, Stack, caller, owner_of, user_stack
from torchsan.probe.patches import Patches


class Latest:
    """For the rules about replicas."""

    model: Callable[[], nn.Module | None] = staticmethod(lambda: None)
    forward: Stack = ()
    backward: Stack = ()
    backward_count = 0


class _Thread(threading.local):
    is_inside_model = False


latest = Latest()
_thread = _Thread()


def install(patches: Patches) -> None:
    patches.wrap(nn.Module, "_call_impl", _call)
    patches.wrap(torch.autograd, "backward", _backward)
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", _next_batch)


def _call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _thread.is_inside_model or (me := rank.current) is None or not _is_users_call():
        return original(module, *args, **kwargs)
    stack, has_grad = user_stack(), torch.is_grad_enabled()
    me.pass_landmark("forward" if has_grad else "forward without gradients", stack)
    if has_grad and (latest.model() is module or next(module.parameters(), None) is not None):
        latest.model, latest.forward = weakref.ref(module), stack
    _thread.is_inside_model = True
    try:
        return original(module, *args, **kwargs)
    except Exception:
        me.pass_landmark("error", stack)
        raise
    finally:
        _thread.is_inside_model = False


def _is_users_call() -> bool:
    frame = caller()  # `Module.__call__`
    return frame is not None and frame.f_back is not None and owner_of(frame.f_back.f_code.co_filename) is Owner.USER


def _backward(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (me := rank.current) is not None:
        latest.backward, latest.backward_count = user_stack(), latest.backward_count + 1
        me.pass_landmark("backward", latest.backward)
    original(*args, **kwargs)


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    if (me := rank.current) is None:
        return original(iterator)
    try:
        batch = original(iterator)
    except Exception as error:
        me.pass_landmark("end of data" if isinstance(error, StopIteration) else "error", user_stack())
        raise
    me.batch_position = iterator._num_yielded
    me.pass_landmark("batch", user_stack())
    return batch
