"""The scale of each layer's output, on a few sampled steps, and whether it explodes with depth."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan.compat.internals import is_in_backward, no_torch_function
from torchsan.compat.modes import dispatch_mode_count
from torchsan.numeric.measure import start_norm
from torchsan.numeric.models import Models
from torchsan.probe import bus
from torchsan.probe.data_parallel import running_replica

MOST_LAYERS = 1024
COLLAPSE = 8
"""A fall by this factor ends a stretch: something has normalised or squashed the values."""
LEAST_WITHOUT_LARGEST_JUMP = 10


class Layer(NamedTuple):
    module: nn.Module
    scale: float
    """The root mean square of its output."""


@dataclass
class Stretch:
    """Layers one after the other, with no normalisation between them."""

    start: float
    layers: list[Layer]

    @property
    def peak(self) -> float:
        return max(layer.scale for layer in self.layers if math.isfinite(layer.scale))

    @property
    def gain(self) -> float:
        return steady_gain(self.start, (layer.scale for layer in self.layers))


def steady_gain(start: float, scales: Iterable[float]) -> float:
    """1 unless several jumps add up. A single one is an input in other units, an outlier, or a new term in a loss."""
    high, largest_jump = start, 1.0
    for scale in filter(math.isfinite, scales):
        high, largest_jump = max(high, scale), max(largest_jump, scale / high)
    return high / start if high / start / largest_jump >= LEAST_WITHOUT_LARGEST_JUMP else 1.0


class _Sample(NamedTuple):
    module: "weakref.ref[nn.Module]"
    normalises: bool
    norms: list[Tensor]
    counts: list[int]


class LayerScales:
    def __init__(self, models: Models) -> None:
        self.is_sampling = True
        self._is_stopped = False
        self._models = models
        self._samples: list[_Sample] = []

    def stop(self) -> None:
        self.is_sampling, self._is_stopped = False, True

    def sample_next(self, is_wanted: bool) -> None:
        self.is_sampling = is_wanted and not self._is_stopped

    def note(self, called: nn.Module, args: Any, output: Any) -> None:
        call, replica = running_replica() or (None, None)
        if not torch.is_grad_enabled() or bus.is_muted() or is_in_backward() or dispatch_mode_count():
            return
        if (call and replica is not call.replicas[0]) or len(self._samples) >= MOST_LAYERS or torch.jit.is_tracing():
            return
        module = self._models.original_of(called)
        first = output[0] if isinstance(output, tuple) and output else output
        with no_torch_function():
            ranks = [weight.dim() for weight in module._parameters.values() if weight is not None]
            normalises = "norm" in type(module).__name__.lower() or (max(ranks, default=0) == 1 and not module._modules)
            ends = [first, *args[:1]] if normalises or max(ranks, default=0) > 1 else []
            norms = [(norm, end.numel()) for end in ends if (norm := start_norm(end)) is not None]
        if norms and not isinstance(module, nn.PReLU):
            self._samples.append(_Sample(weakref.ref(module), normalises, *map(list, zip(*norms, strict=True))))

    def steepest_stretch(self) -> Stretch | None:
        """Of the sampled forward passes, which are then forgotten. This waits for the GPU."""
        samples, self._samples = self._samples, []
        stretches: list[Stretch] = []
        stretch = None
        for sample in samples:
            output, *inputs = (norm.item() / math.sqrt(count) for norm, count in zip(*sample[2:], strict=True))
            if sample.normalises or (module := sample.module()) is None:
                if stretch is not None:  # What is normalised does no harm.
                    stretches.pop()
                stretch = None
            elif stretch is not None and not output < stretch.peak / COLLAPSE:
                stretch.layers.append(Layer(module, output))
            elif 0 < output < math.inf:
                start = min(inputs[0], output) if inputs and inputs[0] > 0 else output
                stretch = Stretch(start, [Layer(module, output)])
                stretches.append(stretch)
        return max(stretches, key=lambda each: each.gain, default=None)
