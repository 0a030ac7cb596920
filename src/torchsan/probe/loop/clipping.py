"""Observe the clipping of gradients. It is kept off the tape, which would have to copy them all."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any, TypeVar

import torch

from torchsan.probe import bus
from torchsan.probe.events.loop import Clipped, ClippedByNorm
from torchsan.probe.loop.function_mode import is_resting, unwatched, unwatched_if_steady
from torchsan.probe.loop.progress import is_hidden
from torchsan.probe.patches import Patches

T = TypeVar("T")


def install(patches: Patches) -> None:
    for name in "clip_grad_norm_", "clip_grad_value_":
        patches.wrap(torch.nn.utils, name, _clip)
    patches.wrap(torch.nn.utils, "get_total_norm", unwatched_if_steady)
    patches.wrap(torch.nn.utils, "clip_grads_with_norm_", _clip_by_norm)


def _clip(original: Callable[..., T], /, parameters: Any, *args: Any, **kwargs: Any) -> T:
    limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
    clip = functools.partial(unwatched, original) if _is_number(limit) else original
    if is_hidden() or not bus.is_heard(Clipped):
        return clip(parameters, *args, **kwargs)
    used, spare = itertools.tee(parameters) if isinstance(parameters, Iterator) else (parameters, parameters)
    if isinstance(parameters, GeneratorType):  # torch warns of an empty one.
        used = (each for each in used)
    result = clip(used, *args, **kwargs)
    listed = [spare] if isinstance(spare, torch.Tensor) else list(spare)
    bus.publish(Clipped(parameters, listed, limit))
    return result


def _clip_by_norm(
    original: Callable[..., None], /, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
) -> None:
    if is_resting() and not is_hidden() and _is_number(max_norm) and isinstance(total_norm, torch.Tensor):
        unwatched(original, parameters, max_norm, total_norm, *args, **kwargs)
        bus.publish(ClippedByNorm(total_norm))
    else:
        original(parameters, max_norm, total_norm, *args, **kwargs)


def _is_number(limit: object) -> bool:
    """Whether the limit cannot spoil a gradient. One that may needs the tape."""
    return isinstance(limit, int | float) and not math.isnan(limit)
