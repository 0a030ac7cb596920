"""When to look, and when a non-finite value counts.

After each `backward`, one reading covers the loss, the gradients and the buffers. A bad loss or gradient is only a
suspicion at first, because GradScaler or the script may skip the step. It is traced once it is about to do harm.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan.compat.internals import TensorBase
from torchsan.numeric import entries, measure, weight_edits
from torchsan.numeric.births import Birth, Way
from torchsan.numeric.models import Models
from torchsan.numeric.scales import ScaleWatch
from torchsan.numeric.search import Lead, Search
from torchsan.numeric.tape import Tapes, site_of
from torchsan.numeric.troubles import Harm, NonFinite
from torchsan.numeric.updates import Updates, parameters_of
from torchsan.probe import bus, optimizers
from torchsan.probe.frames import Site

HOPELESS_SCALE = 2.0**-10
"""GradScaler has halved its scale 26 times by then."""
HOPELESS_SKIPS = 200
SKIPS_AT_EXIT = 3
_gradient_of = TensorBase.grad.__get__


@dataclass
class Suspicion:
    harm: Harm
    lead: Lead
    site: Site | None
    step: int
    scale: float = 1.0
    held: Sequence[object] = ()
    """What the replay needs, and `main` would take with it when it returns."""


class Watch:
    def __init__(self) -> None:
        self.tapes, self.models, self.updates = Tapes(), Models(), Updates()
        self.scales = ScaleWatch(self.models, self.updates, self.weights)
        self.search = Search(self.models, self.updates)
        self.suspicion: Suspicion | None = None
        self.found: NonFinite | None = None
        self.loss_scale: Tensor | None = None
        self.backward_count = 0
        self._backward_count_at_update = self._skips = 0
        self._were_gradients_cleared = False
        self._about_to_spoil: NonFinite | None = None

    @property
    def step(self) -> int:
        return optimizers.steps_done if optimizers.all_optimizers() else self.backward_count

    def weights(self) -> list[Tensor]:
        if trainers := optimizers.all_optimizers():
            return parameters_of(*trainers)
        taped = (value() for tape in self.tapes.latest_first()[:2] for value in list(tape.values.values()))
        leaves = [tensor for tensor in taped if tensor is not None and weight_edits.is_weight(tensor)]
        return list({id(weight): weight for weight in (*self.models.parameters(), *leaves)}.values())

    def suspect(self, harm: Harm, tensors: Sequence[Tensor], site: Site | None, **backward: Any) -> Suspicion:
        return Suspicion(harm, Lead(self.tapes.latest_first(), list(tensors), **backward), site, self.step)

    def hold_on(self, suspicion: Suspicion) -> Suspicion:
        return replace(suspicion, held=[*self.models.roots(), *self.weights(), *optimizers.all_optimizers()])

    def after_backward(self, outputs: Sequence[Tensor], seeds: Any) -> None:
        site, weights = site_of(sys._getframe(2)), self.weights()
        losses = list(outputs) if seeds is None else []
        gradients = [each for weight in weights if weight.is_leaf and (each := _gradient_of(weight)) is not None]
        watched = [*losses, *gradients, *self.models.changing_buffers()]
        norms = measure.norms(watched if self.loss_scale is None else [*watched, self.loss_scale])
        scale = 1.0 if self.loss_scale is None else norms.pop() or 1.0
        first, last = len(losses), len(losses) + len(gradients)
        loss, gradient = sum(norms[:first]) / scale, math.hypot(*norms[first:last]) / scale
        was_sampled = self.scales.note_step(site, self.step, loss, gradient)
        if math.isfinite(sum(norms)):
            self.suspicion, self._skips = None, 0
        else:
            bad = set(map(id, measure.non_finite(watched, norms)))
            spoiled = [weight for weight in weights if weight.is_leaf and id(_gradient_of(weight)) in bad]
            harm = Harm.LOSS if bad.intersection(map(id, losses)) else Harm.GRADIENT
            suspicion = replace(self.suspect(harm, outputs, site, seeds=seeds, spoiled=spoiled), scale=scale)
            self._weigh(suspicion, [buffer for buffer in watched[last:] if id(buffer) in bad])
        if was_sampled and self.suspicion is None:
            self.look_at_weights(site)
        self.backward_count += 1
        self.loss_scale, self._were_gradients_cleared = None, False
        self.tapes.cut()
        entries.start_afresh()

    def _weigh(self, suspicion: Suspicion, bad_buffers: list[Tensor]) -> None:
        if suspicion.harm is Harm.GRADIENT and not suspicion.lead.spoiled:
            self.suspicion, self._skips = None, 0
        elif self.suspicion is None or self._were_gradients_cleared:  # Else an earlier pass has left them so.
            self.suspicion, self._skips = self.hold_on(suspicion), self._skips + 1
        for buffer in bad_buffers:
            self._on_bad_buffer(buffer, suspicion.site)
        if self.suspicion is not None and (suspicion.scale < HOPELESS_SCALE or self._skips >= HOPELESS_SKIPS):
            self.tell(self.explain(replace(self.suspicion, harm=Harm.STALLED)))

    def on_gradients_cleared(self) -> None:
        self._were_gradients_cleared = True

    def before_update(self, optimizer: Optimizer) -> None:
        """The last moment at which the weights are still those of the tape."""
        suspicion, found_inf = self.suspicion, getattr(optimizer, "found_inf", None)
        if suspicion is not None and found_inf is not None and found_inf.item():
            return  # A fused optimizer skips the step itself.
        if suspicion is not None or (self.tapes.current.may_change_gradients and found_inf is None):
            gradients = [weight.grad for weight in parameters_of(optimizer) if weight.grad is not None]
            if bad := measure.non_finite(gradients):
                self._about_to_spoil = self.explain(
                    suspicion or self.suspect(Harm.GRADIENT, bad, site_of(sys._getframe()))
                )
            elif suspicion and suspicion.harm is Harm.LOSS and gradients and not suspicion.lead.spoiled:
                self.tell(self.explain(suspicion))
        self.updates.note_step(optimizer)

    def after_update(self) -> None:
        found, self._about_to_spoil = self._about_to_spoil, None
        if found is not None and measure.non_finite(self.weights()):
            self.tell(found)
        if self.tapes.current.has_graph and self._backward_count_at_update == self.backward_count:
            self.tapes.cut()  # The gradients come from `autograd.grad`.
        self._backward_count_at_update = self.backward_count

    def look_at_weights(self, site: Site | None) -> None:
        for weight in self.updates.spoiled_weights()[:1]:
            self.tell(self._found(self.suspect(Harm.WEIGHT, [], site), self.search.of_weight(weight)))

    def at_exit(self) -> None:
        self.scales.read_layers(None, self.step)
        if (suspicion := self.suspicion) is not None and self._skips >= min(SKIPS_AT_EXIT, self.backward_count) > 1:
            # A short run may end before GradScaler has found its scale. Then the unscaled gradients are finite.
            lead = suspicion.lead
            if suspicion.harm is Harm.GRADIENT and lead.seeds is None:
                lead = replace(lead, seeds=[torch.full_like(each, 1 / suspicion.scale) for each in lead.tensors])
            if (found := self.explain(replace(suspicion, harm=Harm.STALLED, lead=lead))).birth is not None:
                self.tell(found)
        for buffer in measure.non_finite(self.models.changing_buffers()):
            self._on_bad_buffer(buffer, None)
        self.look_at_weights(None)

    def explain(self, suspicion: Suspicion) -> NonFinite:
        self.scales.read_layers(suspicion.site, suspicion.step)
        return self._found(suspicion, None if self.tapes.obstacle else self.search.trace(suspicion.lead))

    def tell(self, found: NonFinite) -> None:
        """Everything after the first is its echo."""
        if self.found is None:
            self.found = found
            bus.publish(found)
            self.tapes.obstacle = "a NaN has been found"
            self.scales.layers.stop()

    def _found(self, suspicion: Suspicion, birth: Any) -> NonFinite:
        victims = suspicion.lead.tensors if suspicion.harm is Harm.BUFFER else suspicion.lead.spoiled or []
        update = birth and birth.way is Way.UPDATE and self.updates.latest_of(birth.tensor)
        return NonFinite(
            suspicion.harm,
            suspicion.site,
            update.step if update else suspicion.step,
            birth,
            self.tapes.obstacle or self.search.obstacle,
            victim=self._name_among(victims),
            subject=self._name_among([birth.tensor] if birth else []),
            explosion=self.scales.explosion_behind(birth, suspicion.site),
            history=self.scales.history,
        )

    def _on_bad_buffer(self, buffer: Tensor, site: Site | None) -> None:
        if self.found is None:
            found = self.explain(self.suspect(Harm.BUFFER, [buffer], site))
            if found.birth is not None and _is_deliberate(found.birth, measure.extent_of(buffer)):
                self.models.stop_watching(buffer)
            else:
                self.tell(found)

    def _name_among(self, tensors: Sequence[Tensor]) -> str | None:
        return next((name for tensor in tensors for name, _, _ in self.models.holders_of(tensor)), None)


def _is_deliberate(birth: Birth, buffer: measure.Extent) -> bool:
    """A mask, a best value so far, or a mark for what is not known yet."""
    if buffer.has_nan:
        return birth.way is Way.WRITTEN and birth.operation.name.startswith("fill")
    return birth.way in (Way.WRITTEN, Way.DATA) or buffer.infinities == (-math.inf,)
