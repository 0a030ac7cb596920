"""Publish single calls into torch. That is too dear for every step, so it is done in sampled ones, or on request."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import get_worker_info

from torchsan.compat.interception import hide_from_compiler
from torchsan.compat.internals import is_in_backward, no_torch_function
from torchsan.compat.modes import dispatch_mode_count
from torchsan.probe import bus, core
from torchsan.probe.events.loop import Traced
from torchsan.probe.loop.progress import Progress, is_hidden
from torchsan.probe.values import tensors_given


def tell_calls(count: int) -> None:
    """Have at least this many of the coming calls published."""
    episode = core.current.episode
    episode.calls_to_tell = max(episode.calls_to_tell, count)


def tell(name: str, args: Any, kwargs: Any, result: Any, writes: bool = False, module: nn.Module | None = None) -> None:
    """Publish a call. Call this only while `episode.calls_to_tell or episode.pace`."""
    episode = core.current.episode
    if not episode.state[Progress].count_call() and not episode.calls_to_tell:
        return
    if get_worker_info() or not bus.is_heard(Traced) or is_in_backward() or is_hidden():
        return
    if dispatch_mode_count() or torch.jit.is_tracing():
        return
    episode.calls_to_tell = max(episode.calls_to_tell - 1, 0)
    with no_torch_function():
        operands = tensors_given((*args, *kwargs.values()))
        target = next(iter((*args, *operands)), None) if writes else result
        bus.publish(Traced(name, args, kwargs, target, operands, writes, module))


hide_from_compiler(tell)
