"""Tell a model's weights from its biases and normalisation scales."""

import re
from collections.abc import Iterable

import torch
from torch import nn

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
LINEAR_IN_WEIGHT = nn.Linear, nn.Bilinear, nn.Embedding, *CONVOLUTIONS
NORM = re.compile(r"(Layer|RMS|Group|Instance|Batch)Norm(\dd)?$", re.IGNORECASE)
"""By the name of a class or of its base, because many models bring their own."""


def weights_of(layers: Iterable[nn.Module]) -> list[torch.Tensor]:
    """Return the model's weights, including frozen ones, which may be trained later."""
    weights: dict[torch.Tensor, None] = {}
    for layer in nn.ModuleList(layers).modules():
        if isinstance(layer, LINEAR_IN_WEIGHT) and _computes_weight(layer):
            raise ValueError(
                f"a `{type(layer).__name__}` computes its weight from other parameters, as `weight_norm` does, so "
                "bounds on those would not bound it; remove that parametrization, or leave it out with `layers=`"
            )
        weights.update(
            {value: None for name, value in layer.named_parameters(recurse=False) if _is_weight(layer, name)}
        )
    return list(weights)


def _computes_weight(layer: nn.Module) -> bool:
    is_stored = "weight" in dict(layer.named_parameters(recurse=False))
    return not is_stored and any(value.requires_grad and value.dim() > 1 for value in layer.parameters())


def _is_weight(layer: nn.Module, name: str) -> bool:
    value: torch.Tensor = getattr(layer, name)
    if isinstance(layer, LINEAR_IN_WEIGHT) and name == "weight":
        return True
    is_norm = any(NORM.search(kind.__name__) for kind in type(layer).__mro__)
    if is_norm or re.search(r"(?<![a-z])bias", name) or value.dim() < 2:
        return False
    # One number per channel, shaped to broadcast as in [1, C, 1, 1], scales or shifts. It mixes nothing.
    return value.dim() == 2 or value.numel() != max(value.shape)
