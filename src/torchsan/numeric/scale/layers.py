"""Measure each layer's output in sampled steps, to tell whether its scale explodes with depth."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchsan.compat.internals import is_in_backward, no_torch_function
from torchsan.compat.modes import dispatch_mode_count
from torchsan.numeric.measure import start_norm
from torchsan.numeric.models import Models
from torchsan.probe import bus
from torchsan.probe.dataparallel.data_parallel import running_replica

MOST_LAYERS = 1024
COLLAPSE = 8
"""A fall by this factor ends a stretch: something has normalised or squashed the values."""
LEAST_WITHOUT_LARGEST_JUMP = 10
UNIT_TOLERANCE = 0.05
STOCK_NORMS = tuple(kind for kind in vars(nn).values() if isinstance(kind, type) and "norm" in kind.__module__)
"""The classes in torch's modules `batchnorm`, `instancenorm` and `normalization`."""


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
    """Return the growth, or 1 unless several jumps add up. One jump is a change of units, or an outlier."""
    high, largest_jump = start, 1.0
    for scale in filter(math.isfinite, scales):
        high, largest_jump = max(high, scale), max(largest_jump, scale / high)
    return high / start if high / start / largest_jump >= LEAST_WITHOUT_LARGEST_JUMP else 1.0


class Sample(NamedTuple):
    module: "weakref.ref[nn.Module]"
    normalises: bool | None
    """Whether the layer normalises. None for a weightless one of the user's: it does if its output has unit size."""
    norms: list[Tensor]
    counts: list[int]


class LayerScales:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._samples: list[Sample] = []

    def take_samples(self) -> list[Sample]:
        samples, self._samples = self._samples, []
        return samples

    def note(self, called: nn.Module, args: Any, output: Any) -> None:
        call, replica = running_replica() or (None, None)
        if not torch.is_grad_enabled() or bus.is_muted() or is_in_backward() or dispatch_mode_count():
            return
        if (call and replica is not call.replicas[0]) or len(self._samples) >= MOST_LAYERS or torch.jit.is_tracing():
            return
        module = self._models.original_of(called)
        first = output[0] if isinstance(output, tuple) and output else output
        with no_torch_function():
            shapes = [weight.shape for weight in module.parameters(recurse=False) if not is_lazy(weight)]
            is_leaf, has_matrix = next(module.children(), None) is None, any(map(_is_matrix, shapes))
            is_stock = type(module).__module__.startswith("torch.nn.")
            has_only_scales = is_leaf and bool(shapes) and not (has_matrix or is_stock)
            is_unknown = is_leaf and not (shapes or is_stock)
            normalises = isinstance(module, STOCK_NORMS) or has_only_scales or (None if is_unknown else False)
            ends = [first, *args[:1]] if normalises is not False or any(len(shape) > 1 for shape in shapes) else []
            norms = [(norm, end.numel()) for end in ends if (norm := start_norm(end)) is not None]
        if norms:
            self._samples.append(Sample(weakref.ref(module), normalises, *map(list, zip(*norms, strict=True))))


def _is_matrix(shape: torch.Size) -> bool:
    return sum(size > 1 for size in shape) > 1 or (len(shape) == 2)


def steepest_stretch(samples: Iterable[Sample], norms: Iterable[float]) -> Stretch | None:
    """Return the run of layers that grows most. `norms` holds the values of the samples' norms, in order."""
    stretches: list[Stretch] = []
    stretch, values = None, iter(norms)
    for sample in samples:
        output, *inputs = (next(values) / math.sqrt(count) for count in sample.counts)
        if sample.normalises is None and not math.isclose(output, 1, rel_tol=UNIT_TOLERANCE):
            continue
        if sample.normalises is not False or (module := sample.module()) is None:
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
