"""Keep a short history of losses and norms, and tell from it whether they explode."""

import functools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchsan.numeric.scale.layers import Stretch, steady_gain
from torchsan.numeric.weight_edits import WeightEdit, edit_of
from torchsan.probe.code.frames import Site

STEPS_KEPT = 32
LAYER_GAIN, LAYER_PEAK = 300, 100
"""Above both limits, growth over layers is an explosion."""
SUSPECT_LAYER_GAIN = 30
"""From this gain on, the layers are to blame if the loss explodes later."""
LOSS_GAIN, WEIGHT_GAIN = 1e3, 2
"""A loss that stays this far above its first, while the weights grow too, is exploding."""
SLOW_LOSS_GAIN = 1e8
SUSPECT_LOSS_GAIN = 10
"""From this gain of the loss on, the weights are measured in every step."""


class Scales(NamedTuple):
    step: int
    loss: float
    """Its magnitude."""
    gradient: float
    weight: float | None


@dataclass
class LayerGrowth:
    stretch: Stretch
    names: list[str]
    edit: WeightEdit | None
    step: int
    has_no_negative_weight: bool

    @property
    def is_explosion(self) -> bool:
        return self.stretch.gain >= LAYER_GAIN and self.stretch.peak >= LAYER_PEAK


@dataclass
class History:
    """The first and the recent scales of the passes from one `backward` line."""

    first: Scales
    recent: deque[Scales] = field(default_factory=lambda: deque(maxlen=STEPS_KEPT))
    falls: int = 0
    """How many of the latest large losses in a row were negative."""

    @property
    def baseline(self) -> float:
        """The first loss, or 1 if that is more. A loss near 0, such as a critic's, says nothing of its usual size."""
        return max(self.first.loss, 1.0)

    @property
    def weight_gain(self) -> float:
        weights = [scales.weight for scales in self.recent if scales.weight is not None]
        return max(weights) / self.first.weight if weights and self.first.weight else math.inf

    @property
    def is_falling(self) -> bool:
        """Whether the loss is large by falling, as the optimizer is asked to make it. An overshoot makes it rise."""
        return self.falls >= 2

    @functools.cached_property
    def suspect_loss(self) -> float:
        return self.baseline * SUSPECT_LOSS_GAIN

    def is_exploding(self) -> bool:
        """Whether loss and weights keep growing fast. A single spike does not count, nor does a slow climb."""
        losses = [scales.loss for scales in self.recent if math.isfinite(scales.loss)]
        if self.falls or len(losses) < 3:
            return False
        if min(losses[-2:]) < self.baseline * LOSS_GAIN or self.weight_gain < WEIGHT_GAIN:
            return False
        if steady_gain(max(losses[0], self.baseline), losses) == 1 and losses[-1] < self.baseline * SLOW_LOSS_GAIN:
            return False
        return min(losses[-2:]) >= min(losses[0] * LOSS_GAIN, self.baseline * SLOW_LOSS_GAIN)

    def led_to_overflow(self) -> bool:
        """Whether growth explains an overflow that has happened. This takes less evidence than `is_exploding`."""
        losses = [scales.loss for scales in self.recent if math.isfinite(scales.loss)]
        has_loss_grown = max(losses, default=0) >= self.baseline * LOSS_GAIN / 10 and self.weight_gain >= WEIGHT_GAIN
        is_early = self.recent[0] is self.first
        return has_loss_grown or (is_early and bool(self.first.weight) and self.weight_gain >= WEIGHT_GAIN * 10)


@dataclass
class Explosion:
    """The scale has exploded: over layers if `layers` is given, else over steps."""

    layers: LayerGrowth | None
    history: History | None
    optimizer: Optimizer | None
    update: Site | None
    """The line of a hand-written update."""
    symptom: Site | None
    input_scale: float | None = None


def fresh_edit_in(stretch: Stretch, since_step: int) -> WeightEdit | None:
    """The edit that most of these layers share, if no step can have hidden its effect."""
    edits = [edit for edit in map(edit_of, weights_in(stretch)) if edit and edit.first_step >= since_step]
    return max(edits, key=lambda edit: sum(other.site == edit.site for other in edits), default=None)


def weights_in(stretch: Stretch) -> list[Tensor]:
    return [weight for layer in stretch.layers for weight in layer.module.parameters(recurse=False) if weight.dim() > 1]
