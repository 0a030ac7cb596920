"""Decide when to look for non-finite values, and when one counts.

Each `backward` hands in the norms of the loss, the gradients and the buffers, and one reading covers all the passes of
a step. A bad loss or gradient is only a suspicion at first, because GradScaler or the script may skip the step. It is
traced once it is about to do harm.
"""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan.compat.internals import TensorBase
from torchsan.numeric import inputs, measure, weight_edits
from torchsan.numeric.events import Harm, NonFinite
from torchsan.numeric.models import Models
from torchsan.numeric.nan.batches import Batches
from torchsan.numeric.nan.search import Search, TraceTarget
from torchsan.numeric.nan.sources import NanSource, SourceKind
from torchsan.numeric.nan.steps import has_own_step
from torchsan.numeric.scale.watch import ScaleWatch
from torchsan.numeric.tape.calls import MOST_KEPT_BYTES, Tape, Tapes, Value
from torchsan.numeric.tape.recorder import stop_taping
from torchsan.numeric.updates import Updates
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, site_of
from torchsan.probe.loop import optimizers
from torchsan.probe.loop.function_mode import COMPILED
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.loop.progress import Progress
from torchsan.probe.loop.readings import Readings
from torchsan.virtual.machine import memory

HOPELESS_SCALE = 2.0**-10
"""A GradScaler that is down to this scale has halved it 26 times, and will find none that works."""
HOPELESS_SKIPS = 200
BYTES_PER_CALL = 512
"""About what a tape needs for one call."""
SKIPS_AT_EXIT = 3
MOST_SCALED_LOSSES = 8
"""No scale cures a non-finite loss. From this many on it counts, if they are most of the steps."""
_gradient_of, _is_leaf = TensorBase.grad.__get__, TensorBase.is_leaf.__get__


@dataclass
class Suspicion:
    harm: Harm
    target: TraceTarget
    site: Site | None
    step: int
    scale: float = 1.0
    held: Sequence[object] = ()
    """What the replay needs, and `main` would take with it when it returns."""
    is_guess: bool = False
    """No non-finite value has been seen, so it counts only if the replay finds one."""
    source: NanSource | None = None
    """Set if it had to be traced before it did harm."""


class Pass(NamedTuple):
    """A backward pass whose norms have not been read. It keeps neither the graph nor the model alive."""

    tapes: tuple[Tape, Tape | None]
    """Its own, and the one before."""
    outputs: list[Tensor]
    values: list[Value]
    """The outputs' names on the tape."""
    seeds: Any
    site: Site | None
    step: int
    norms: measure.Norms
    """The norms of the losses, the gradients, the buffers, and a GradScaler's scale."""
    trained: list[int]
    """The ids of the weights that have those gradients."""
    buffers: list[Tensor]
    is_scaled: bool
    is_sampled: bool


class Watch:
    def __init__(self) -> None:
        self.tapes, self.models, self.updates = core.of_episode(Tapes), Models(), Updates()
        self.scales = ScaleWatch(self.models, self.updates, self.weights)
        self.search = Search(self.models, self.updates)
        core.of_episode(Batches).search = self.search.trace_in_batch
        self.suspicion: Suspicion | None = None
        self.found: NonFinite | None = None
        self.loss_scale: Tensor | None = None
        self.backward_count = 0
        self._backward_count_at_update = self._skips = self._attempts = self._bad_scaled_losses = 0
        self._stall: NonFinite | None = None
        """What the skipped steps will be blamed on, if no step follows. It is set when their tape is given up."""
        self._finite_after: int | None = None
        """The backward pass whose gradients, as the script has edited them, were last read as finite."""
        self._own_step_after: int | None = None
        """The backward pass after which the running step began, if that is not one of torch's."""
        self.were_gradients_cleared = True
        self._about_to_spoil: NonFinite | None = None
        self._looked_at: dict[Optimizer, NonFinite | None] = {}
        """The optimizers that the running compiled call may step, each with the bad loss that it would learn from."""
        self.follows_steps = False
        """The script edits gradients or takes them from `autograd.grad`, or its optimizer is not one of torch's."""
        self._readings = core.of_episode(Readings)
        self.unread = self._unread_bytes = 0
        """The passes whose norms have not been read, and what their tapes keep."""
        self._weight_norm = functools.cache(self.scales.weight_norm)
        """Cached for the passes of one reading."""

    @property
    def step(self) -> int:
        return core.step_number() if optimizers.all_optimizers() else self.backward_count

    def weights(self) -> list[Tensor]:
        if trainers := optimizers.all_optimizers():
            return parameters_of(*trainers)
        taped = (value() for tape in self.tapes.latest_first()[:2] for value in list(tape.values.values()))
        leaves = [tensor for tensor in taped if tensor is not None and weight_edits.is_weight(tensor)]
        return list({id(weight): weight for weight in (*self.models.parameters(), *leaves)}.values())

    def suspect(self, harm: Harm, tensors: Sequence[Tensor], site: Site | None, **backward: Any) -> Suspicion:
        return Suspicion(harm, TraceTarget(self.tapes.latest_first(), list(tensors), **backward), site, self.step)

    def keep_alive(self, suspicion: Suspicion) -> Suspicion:
        return replace(suspicion, held=[*self.models.roots(), *self.weights(), *optimizers.all_optimizers()])

    def after_backward(self, outputs: list[Tensor], seeds: Any, site: Site | None, trainers: list[Optimizer]) -> None:
        episode, tapes, tape = core.current.episode, self.tapes, self.tapes.current
        weights = list(filter(_is_leaf, parameters_of(*trainers) if trainers else self.weights()))
        if len(trainers) > 1:  # They may share some.
            weights = list({id(weight): weight for weight in weights}.values())
        gradients = list(map(_gradient_of, weights))
        if NoneType in map(type, gradients):
            weights = [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]
            gradients = list(map(_gradient_of, weights))
        detached = list(map(memory.uncounted if seeds is None else Tensor.detach, outputs))
        buffers, scale = self.models.changing_buffers(), [] if self.loss_scale is None else [self.loss_scale]
        losses = detached if seeds is None else []
        norms = measure.start_norms(
            [*losses, *gradients, *buffers, *scale], slice(len(losses), len(losses) + len(gradients))
        )
        step, values = core.step_number() if trainers else self.backward_count, list(map(tape.name, outputs))
        taped = (tape, tapes.previous), detached, values, seeds
        unread = Pass(*taped, site, step, norms, list(map(id, weights)), buffers, bool(scale), bool(episode.pace))
        if episode.pace:
            self.scales.hand_in_layers(site, step)
        self._readings.hand_in(norms.vectors, functools.partial(self._judge, unread))
        self.unread += 1
        self._unread_bytes += tape.kept_bytes + BYTES_PER_CALL * (len(tape.calls) + len(weights))
        self._unread_bytes += norms.pool.flat.nbytes if norms.pool else 0
        self.backward_count += 1
        self.loss_scale = None
        is_whole = tapes.will_stay_whole()
        tapes.cut()
        inputs.clear_recent_errors()
        # A pass can be judged later only while its inputs are kept, and its weights are known to stay as they are.
        if not (seeds is None and is_whole and self._unread_bytes < MOST_KEPT_BYTES and trainers):
            self.judge_unread()

    def judge_unread(self) -> None:
        """Judge the passes that are still unread. This waits for a real GPU."""
        if self.unread:
            self._readings.read()

    def _judge(self, unread: Pass, values: list[float]) -> None:
        self.unread -= 1
        norms = unread.norms.arrange(values)
        scale = (norms.pop() or 1.0) if unread.is_scaled else 1.0
        last = len(norms) - len(unread.buffers)
        first = last - len(unread.trained)
        if self.found is None:
            loss, gradient = sum(norms[:first]) / scale, math.hypot(*norms[first:last]) / scale
            self.scales.note_pass(
                unread.site, unread.step, loss, gradient, self._weight_norm, unread.outputs, unread.is_sampled
            )
            self._attempts += self.were_gradients_cleared
            if not math.isfinite(sum(norms)):
                self._suspect_pass(unread, norms[:first], norms[first:last], norms[last:], scale)
            elif unread.trained or self.were_gradients_cleared:  # FSDP shows no gradient until it reduces them.
                self._acquit()
        self.were_gradients_cleared = False
        if not self.unread:
            self._unread_bytes = 0
            self._weight_norm.cache_clear()
            self.tapes.release_first()
            if unread.is_sampled and self.suspicion is None:
                self.look_at_weights(unread.site)

    def _suspect_pass(
        self, unread: Pass, losses: list[float], gradients: list[float], buffers: list[float], scale: float
    ) -> None:
        """Find out which of a pass's tensors are non-finite, given their norms."""
        if not (weights := {id(weight): weight for weight in self.weights()}):
            return  # The model is gone.
        core.of_episode(Progress).suspect()
        bad_losses = measure.non_finite(unread.outputs[: len(losses)], losses)
        has_bad_loss = any(not (unread.is_scaled and _has_outgrown_half(loss)) for loss in bad_losses)
        measured = zip(map(weights.get, unread.trained), gradients, strict=True)
        spoiled = [each for each, norm in measured if each is not None and _is_spoiled(each, norm, has_bad_loss)]
        tapes = self.tapes.latest_first(unread.tapes)
        target = TraceTarget(tapes, unread.outputs, unread.seeds, spoiled, unread.values)
        suspicion = Suspicion(Harm.LOSS if has_bad_loss else Harm.GRADIENT, target, unread.site, unread.step, scale)
        self._update_suspicion(suspicion, measure.non_finite(unread.buffers, buffers))

    def forget(self) -> None:
        """Drop every reference to the script's tensors."""
        self.judge_unread()
        self._stall = self._stall or self._explain_stall()
        self.tapes.forget()
        self.suspicion = None

    def _acquit(self) -> None:
        self.suspicion, self._stall, self._skips = None, None, 0

    def _update_suspicion(self, suspicion: Suspicion, bad_buffers: list[Tensor]) -> None:
        if suspicion.harm is Harm.GRADIENT and not suspicion.target.spoiled:
            self._acquit()
        elif self.suspicion is None or self.were_gradients_cleared:  # Else an earlier pass spoiled the gradients.
            self.suspicion, self._skips = self.keep_alive(suspicion), self._skips + 1
            self._bad_scaled_losses += suspicion.harm is Harm.LOSS and suspicion.scale != 1
        for buffer in bad_buffers:
            self._on_bad_buffer(buffer, suspicion.site, suspicion.target.tapes)
        is_hopeless = suspicion.scale < HOPELESS_SCALE or self._skips >= HOPELESS_SKIPS
        is_usual = self._bad_scaled_losses >= max(MOST_SCALED_LOSSES, self._attempts / 2)
        if self.suspicion is not None and (is_hopeless or (is_usual and self.suspicion.harm is Harm.LOSS)):
            self.publish_first(self.explain(replace(self.suspicion, harm=Harm.STALLED)))

    def after_clipping(self, norm: Tensor) -> None:
        """Add the norm to the step's one reading. If it is finite, the gradients are as finite as they were."""

        def judge(values: list[float]) -> None:
            if self.suspicion is None and not math.isfinite(sum(values)):
                self.suspicion = suspicion

        suspicion = self.suspect(Harm.GRADIENT, [norm], site_of(sys._getframe()))
        self._readings.hand_in(measure.start_norms([norm]).vectors, judge)

    def before_step(self, optimizer: Optimizer) -> None:
        """Add to the step's one reading what `before_update` needs, such as gradients that the script has edited."""

        def note(backward_count: int, norms: list[float]) -> None:
            self._finite_after = backward_count if math.isfinite(sum(norms)) else None

        self.updates.before_step(optimizer)
        if self.tapes.current.may_change_gradients and not hasattr(optimizer, "found_inf"):
            norms = measure.start_norms(_gradients_of(optimizer))
            self._readings.hand_in(norms.vectors, functools.partial(note, self.backward_count))

    def before_update(self, optimizer: Optimizer) -> None:
        """Trace a bad gradient now, the last moment at which the weights are still those of the tape."""
        if self._own_step_after == self.backward_count:
            return  # It is the one that another optimizer wraps or extends, whose step has begun.
        tape, is_own = self.tapes.current, has_own_step(optimizer)
        self._own_step_after = self.backward_count if is_own else None
        if (is_own or tape.may_change_gradients or tape.has_graph) and not self.follows_steps:
            self.follows_steps = True
            bus.refresh()
        found_inf = getattr(optimizer, "found_inf", None)
        if self.suspicion is not None and found_inf is not None and found_inf.item():
            return  # A fused optimizer skips the step itself.
        if bad_loss := self._look_at_gradients(optimizer, may_be_edited=found_inf is None):
            self.publish_first(bad_loss)
        self.updates.note_step(optimizer)
        if is_own:
            self.search.steps.before_update(optimizer)

    def before_compiled_update(self, optimizer: Optimizer) -> None:
        """Trace a bad gradient, and hold the result back until the optimizer is known to have stepped."""
        self._looked_at[optimizer] = self._look_at_gradients(optimizer, may_be_edited=True)

    def after_compiled_call(self, stepped: list[Optimizer]) -> None:
        looked_at, self._looked_at = self._looked_at, {}
        for optimizer in stepped:
            if optimizer in looked_at and not self.tapes.obstacle:  # Else its gradients may not have been finite.
                self.updates.note_step(optimizer)
            if bad_loss := looked_at.get(optimizer):
                self.publish_first(bad_loss)
            self.after_update(optimizer)
        self._publish_if_spoiled()  # The update may be written by hand.

    def _look_at_gradients(self, optimizer: Optimizer, may_be_edited: bool) -> NonFinite | None:
        """Trace bad gradients, for `after_update`. If they are finite but the loss is not, return its trace."""
        is_edited = may_be_edited and self.tapes.current.may_change_gradients
        if (suspicion := self.suspicion) is None and not (is_edited and self._finite_after != self.backward_count):
            return None
        gradients = _gradients_of(optimizer)
        if bad := measure.non_finite(gradients):
            core.of_episode(Progress).suspect()
            self._about_to_spoil = self.explain(suspicion or self.suspect(Harm.GRADIENT, bad, site_of(sys._getframe())))
        elif suspicion and suspicion.harm is Harm.LOSS and gradients and not suspicion.target.spoiled:
            return self.explain(suspicion)
        return None

    def _publish_if_spoiled(self) -> None:
        found, self._about_to_spoil = self._about_to_spoil, None
        if found is not None and measure.non_finite(self.weights()):
            self.publish_first(found)

    def after_update(self, optimizer: Optimizer) -> None:
        self._own_step_after = None
        self._publish_if_spoiled()
        if self.found is None and has_own_step(optimizer):  # It can be followed only while the gradients are there.
            self._blame_weights(self.updates.spoiled_weights(optimizer), site_of(sys._getframe()))
        self.search.steps.after_update()
        if self.tapes.current.has_graph and self._backward_count_at_update == self.backward_count:
            self.tapes.cut()  # The gradients come from `autograd.grad`.
            self.tapes.release_first()
        self._backward_count_at_update = self.backward_count

    def look_at_weights(self, site: Site | None) -> None:
        self._blame_weights(self.updates.spoiled_weights(), site)

    def _blame_weights(self, spoiled: list[Tensor], site: Site | None) -> None:
        for weight in spoiled[:1]:
            self.publish_first(self._found(self.suspect(Harm.WEIGHT, [], site), self.search.of_weight(weight)))

    def at_exit(self) -> None:
        self._read_layers(None, self.step)
        if found := self._stall or self._explain_stall():
            self.publish_first(found)
        for buffer in measure.non_finite(self.models.changing_buffers()):
            self._on_bad_buffer(buffer, None, self.tapes.latest_first())
        self.look_at_weights(None)
        if self.tapes.obstacle == COMPILED and any(measure.extent_of(each).has_nan for each in self.weights()):
            made = next((optimizers.history_of(each).created for each in optimizers.all_optimizers()), ())
            self.publish_first(self.explain(self.suspect(Harm.WEIGHT, [], next(iter(made), None))))

    def _explain_stall(self) -> NonFinite | None:
        """Explain why the latest steps were skipped, unless they are few or a lower scale would cure them."""
        if (suspicion := self.suspicion) is None:
            return None
        is_each_skipped = self._skips >= self._attempts and (self._skips > 1 or suspicion.scale != 1)
        if self._skips < SKIPS_AT_EXIT and not is_each_skipped:
            return None
        stalled, target = replace(suspicion, harm=Harm.STALLED), suspicion.target
        if suspicion.harm is Harm.LOSS:
            return self.explain(stalled)
        # A short run may end before GradScaler has found its scale. Then the unscaled gradients are finite.
        if target.seeds is None and suspicion.scale != 1:
            is_scale = self.search.trace(replace(target, may_run_hooks=False)) is not None
            seeds = [torch.full_like(each, 1 / suspicion.scale) for each in target.tensors]
            target = replace(target, seeds=seeds, may_run_hooks=not is_scale)
        found = self.explain(replace(stalled, target=target))
        return found if found.source is not None else None

    def explain(self, suspicion: Suspicion) -> NonFinite:
        self._read_layers(suspicion.site, suspicion.step)
        source = suspicion.source or (None if self.tapes.obstacle else self.search.trace(suspicion.target))
        return self._found(suspicion, source)

    def _read_layers(self, site: Site | None, step: int) -> None:
        self.scales.hand_in_layers(site, step)
        self._readings.read()

    def publish_first(self, found: NonFinite) -> None:
        """Publish the first NaN and stop taping. Later ones follow from it."""
        if self.found is None:
            self.found = found
            bus.publish(found)
            stop_taping(self.tapes, "a NaN has been found")

    def _found(self, suspicion: Suspicion, source: Any) -> NonFinite:
        victims = suspicion.target.tensors if suspicion.harm is Harm.BUFFER else suspicion.target.spoiled or []
        update = source and source.kind is SourceKind.UPDATE and self.updates.latest_of(source.tensor)
        return NonFinite(
            suspicion.harm,
            suspicion.site,
            update.step if update else suspicion.step,
            source,
            self.tapes.obstacle or self.search.obstacle,
            victim=self._name_among(victims),
            subject=self._name_among([source.tensor] if source else []),
            explosion=self.scales.explosion_behind(source, suspicion.site),
            history=self.scales.history,
        )

    def _on_bad_buffer(self, buffer: Tensor, site: Site | None, tapes: list[Tape]) -> None:
        if self.found is None:
            found = self.explain(Suspicion(Harm.BUFFER, TraceTarget(tapes, [buffer]), site, self.step))
            if found.source is not None and _is_deliberate(found.source, measure.extent_of(buffer)):
                self.models.stop_watching(buffer)
            else:
                self.publish_first(found)

    def _name_among(self, tensors: Sequence[Tensor]) -> str | None:
        return next((name for tensor in tensors for name, _, _ in self.models.holders_of(tensor)), None)


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight.grad for weight in parameters_of(optimizer) if weight.grad is not None]


def _has_outgrown_half(loss: Tensor) -> bool:
    """Whether a scaled loss may be infinite only by its scale."""
    return loss.dtype is torch.float16 and not measure.extent_of(loss).has_nan


def _is_spoiled(weight: Tensor, norm: float, has_bad_loss: bool) -> bool:
    """Whether the weight's gradient was non-finite. An infinite norm may be the overflow of finite elements."""
    if math.isfinite(norm) or math.isnan(norm) or has_bad_loss:
        return not math.isfinite(norm)
    return (gradient := _gradient_of(weight)) is not None and not measure.is_finite(gradient)


def _is_deliberate(source: NanSource, buffer: measure.Extent) -> bool:
    """Whether a non-finite buffer is meant: a mask, a best value so far, or a mark for what is not known yet."""
    if buffer.has_nan:
        return source.kind is SourceKind.WRITTEN and source.operation.name.startswith("fill")
    return source.kind in (SourceKind.WRITTEN, SourceKind.DATA) or buffer.infinities == (-math.inf,)
