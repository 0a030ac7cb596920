"""Keep the history of scales, and publish an explosion."""

import functools
import math
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from torchsan.numeric import measure, weight_edits
from torchsan.numeric.models import Models
from torchsan.numeric.nan.sources import NanSource, SourceKind
from torchsan.numeric.scale import growth
from torchsan.numeric.scale.growth import Explosion, History, LayerGrowth, Scales
from torchsan.numeric.scale.layers import LayerScales, Sample, steepest_stretch
from torchsan.numeric.updates import Updates
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.loop.readings import Readings

LARGE = 50
"""Even `exp` needs about this much to overflow. A failure among smaller operands is no matter of scale."""


class ScaleWatch:
    def __init__(self, models: Models, updates: Updates, weights: Callable[[], list[Tensor]]) -> None:
        self.layers = LayerScales(models)
        self.history: History | None = None
        self._models, self._updates, self._weights = models, updates, weights
        self._histories: dict[Site | None, History] = {}
        self._sampled_step = -1
        self._input_scale: float | None = None
        self._suspect: LayerGrowth | None = None
        self._published: Explosion | None = None

    def note_pass(
        self,
        site: Site | None,
        step: int,
        loss: float,
        gradient: float,
        weight: Callable[[], float | None],
        outputs: list[Tensor],
        is_sampled: bool,
    ) -> None:
        """Add a backward pass to its line's history. The weights' norm and the outputs' sign each cost a wait."""
        history = self._histories.get(site)
        is_weighed = is_sampled or history is None or not loss < history.suspect_loss
        scales = Scales(step, loss, gradient, weight() if is_weighed else None)
        if history is None and math.isfinite(loss):
            history = self._histories[site] = History(scales)
        if history is not None:
            self.history = history
            history.recent.append(scales)
            if history.suspect_loss <= loss < math.inf:
                history.falls = history.falls + 1 if sum(measure.extent_of(each).high for each in outputs) < 0 else 0
            if is_weighed and history.is_exploding():
                self._publish_once(self._explosion(site))

    def weight_norm(self) -> float | None:
        """Return the norm of all weights, or None if one is non-finite: that is a mask or damage, not growth."""
        weights = self._weights()
        norms = measure.norms(weights)
        return None if measure.non_finite(weights, norms) else math.hypot(*norms)

    def on_new_optimizer(self) -> None:
        """Forget the histories: another trial or stage may well have losses of another size."""
        self._histories.clear()

    def hand_in_layers(self, site: Site | None, step: int) -> None:
        """Have the layers that were sampled so far judged at the next reading."""
        if samples := self.layers.take_samples():
            vectors = [norm for sample in samples for norm in sample.norms]
            core.of_episode(Readings).hand_in(vectors, functools.partial(self._judge_layers, site, step, samples))

    def _judge_layers(self, site: Site | None, step: int, samples: list[Sample], norms: list[float]) -> None:
        if (stretch := steepest_stretch(samples, norms)) is None:
            return
        edit = growth.fresh_edit_in(stretch, self._sampled_step + 1) if core.step_number() or step == 0 else None
        is_first, self._sampled_step = self._sampled_step < 0, core.step_number()
        if is_first:
            self._input_scale = stretch.start
        if not (is_first or edit) or self._suspect or stretch.gain < growth.SUSPECT_LAYER_GAIN:
            return
        names = [self._models.path_of(layer.module) or type(layer.module).__name__ for layer in stretch.layers]
        is_non_negative = all(measure.extent_of(weight).low >= 0 for weight in growth.weights_in(stretch))
        grown = LayerGrowth(stretch, names, edit, step, is_non_negative)
        self._suspect = grown if edit or grown.is_explosion else None
        if grown.is_explosion:
            self._publish_once(self._explosion(site))

    def explosion_behind(self, source: NanSource | None, symptom: Site | None) -> Explosion | None:
        if source is not None and source.kind not in (
            SourceKind.FORWARD,
            SourceKind.BACKWARD,
            SourceKind.UPDATE,
            SourceKind.WEIGHT,
        ):
            return None
        has_grown = self._suspect is not None or (self.history is not None and self.history.led_to_overflow())
        if self._published or (has_grown and (source is None or _is_overflow(source))):
            return self._explosion(symptom)
        return None

    def _explosion(self, symptom: Site | None) -> Explosion:
        optimizer = (
            self._published.optimizer
            if self._published
            else max(self._updates.recent(), key=_largest_weight, default=None)
        )
        edited = next((edit.site for edit in map(weight_edits.edit_of, self._weights()) if edit), None)
        return Explosion(self._suspect, self.history, optimizer, edited, symptom, self._input_scale)

    def _publish_once(self, explosion: Explosion) -> None:
        if self._published is None:
            self._published = explosion
            bus.publish(explosion)


def _largest_weight(optimizer: Optimizer) -> float:
    """Return the largest norm of the optimizer's weights. Of several, the one with the largest is blamed."""
    return max((norm if norm == norm else math.inf for norm in measure.norms(parameters_of(optimizer))), default=0)


def _is_overflow(source: NanSource) -> bool:
    operands = (source.derivative or (source.in_step or source).operation).operands
    sizes = [operand.magnitude for operand in operands if isinstance(operand, measure.Extent)]
    return not sizes or max(sizes) > LARGE
