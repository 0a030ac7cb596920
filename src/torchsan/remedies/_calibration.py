"""Set each layer's scale and bias from what it does to one batch."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchsan.remedies._weights import CONVOLUTIONS, LINEAR_IN_WEIGHT


def calibrate(
    model: nn.Module,
    weights: set[torch.Tensor],
    rescale: Callable[[torch.Tensor, float], None],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """In one forward pass, give each layer that has one of the weights an output of mean 0 and unit size."""
    while isinstance(model, nn.DataParallel | DistributedDataParallel):
        model = model.module
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, LINEAR_IN_WEIGHT)}
    pending = set(weights)

    def adjust(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer.weight not in pending:
            return
        pending.remove(layer.weight)
        bias = getattr(layer, "bias", None)
        channels = _by_channel(layer, layer.forward(*args, **kwargs))
        # A single value per channel has no mean to take off: nothing would be left.
        can_centre = bias is not None and bias.requires_grad and channels.shape[1] > 1
        size = float((channels - channels.mean(1, keepdim=True) if can_centre else channels).square().mean().sqrt())
        if not math.isfinite(size):
            raise ValueError(f"the output of `{names[layer] or type(layer).__name__}` is not finite for this batch")
        if size:
            rescale(layer.weight, 1 / size)
        if bias is not None and can_centre:
            bias.sub_(_by_channel(layer, layer.forward(*args, **kwargs)).mean(1))

    device = next(model.parameters()).device

    def moved(value: object) -> object:
        """As the wrappers would have."""
        return value.to(device) if isinstance(value, torch.Tensor) else value

    with contextlib.ExitStack() as undo:
        undo.callback(_snapshot(model.buffers()))
        for layer in names:
            undo.enter_context(layer.register_forward_pre_hook(adjust, with_kwargs=True))
        model(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})


@contextlib.contextmanager
def restored_on_error(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(_snapshot(tensors))
        yield
        undo.pop_all()


def _snapshot(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    copies = [(tensor, tensor.clone()) for tensor in tensors]

    def restore() -> None:
        for tensor, copy in copies:
            tensor.copy_(copy)

    return restore


def _by_channel(layer: nn.Module, output: torch.Tensor) -> torch.Tensor:
    spatial = len(layer.kernel_size) if isinstance(layer, CONVOLUTIONS) else 0
    channels = output.movedim(-1 - spatial, 0)
    return channels.reshape(len(channels), -1).float()
