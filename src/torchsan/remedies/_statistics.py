"""Keep stand-in rows, and too few rows, out of what a model learns without gradients."""

from contextlib import ExitStack

import torch
from torch import nn

INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d


def batch_norms(model: nn.Module) -> list[nn.Module]:
    tracking = (layer for layer in model.modules() if hasattr(layer, "track_running_stats"))
    return [layer for layer in tracking if not isinstance(layer, INSTANCE_NORMS)]


def hold_in_eval(layer: nn.Module, model: nn.Module, undo: ExitStack) -> None:
    """Keep the layer in eval mode until `undo` closes, and then give it the mode that was last asked for.

    A forward hook would not do, because a compiled model ignores hooks that come late.
    """
    # By the model's mode at the time, because Lightning ends a validation without a call of `train`.
    wanted = {model.training and layer is not model: layer.training}

    def train(mode: bool = True) -> nn.Module:
        wanted[model.training] = mode
        return layer

    layer.eval()
    undo.callback(lambda: layer.train(wanted.get(model.training, model.training)))
    if "train" in vars(layer):
        undo.callback(vars(layer).update, train=layer.train)
    else:
        undo.callback(vars(layer).pop, "train")
    vars(layer)["train"] = train


def keep_buffers(model: nn.Module, undo: ExitStack) -> None:
    """Give the model's buffers their present values again when `undo` closes."""
    copies = {name: buffer.clone() for name, buffer in model.named_buffers() if not nn.parameter.is_lazy(buffer)}

    @torch.no_grad()
    def restore() -> None:
        for name, buffer in model.named_buffers():
            # A buffer of another shape is a cache that has grown.
            if name in copies and buffer.shape == copies[name].shape:
                buffer.data.copy_(copies[name])  # Through `data`, because a backward pass may still be due.

    undo.callback(restore)
