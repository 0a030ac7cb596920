"""Gradients are clipped and applied at their true scale, and fit into their type."""

import functools
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.checks.training import statements
from torchsan.checks.training.books import Book, Books
from torchsan.checks.training.opening import Review, early, is_readable, measuring, read_later
from torchsan.compat.graphs import node_of
from torchsan.compat.internals import is_still_scaled, loss_scale_of
from torchsan.findings import Finding
from torchsan.findings.rules.training import CLIP_WITHOUT_EFFECT, GRADIENTS_UNDERFLOW, NO_LOSS_SCALE, SCALED_GRADIENTS
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.loop import (
    BackwardEnded,
    BeforeUpdate,
    Clipped,
    LossScaled,
    OptimizerCreated,
    ScalerStepped,
    Traced,
)
from torchsan.probe.guard import contained
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.values import by_blocks, share_of

LEAST_FACTOR = 16
"""A limit that is nearer than this to the loss scale has been multiplied by it."""
LEAST_NORMAL, FEW_BITS = 2.0**-14, 2.0**-21
"""Below the first, float16 loses a bit with each halving. Below the second, three are left."""
MOST_LAYERS, LEAST_LOST = 32, 0.3


class Clipping:
    def __init__(self) -> None:
        self._order: defaultdict[Book, str] = defaultdict(str)
        """For each optimizer, the [b]ackward passes, [c]lips and [s]teps so far."""
        self._clipped: dict[Book, Stack] = {}
        self._iterators: deque[object] = deque(maxlen=4)

    @on(Clipped)
    @early
    def spent_iterator(self, clip: Clipped) -> Finding | None:
        for optimizer in _holders_of(clip.parameters) if _is_limit(clip.limit) else ():
            book = core.of_episode(Books).of(optimizer)
            self._order[book] += "c"
            self._clipped[book] = user_stack()
        if clip.parameters or not any(clip.given is each for each in self._iterators):
            self._iterators.extend([clip.given] if isinstance(clip.given, Iterator) else [])
            return None
        return Finding(
            CLIP_WITHOUT_EFFECT,
            "the iterator of parameters has been used up, so no gradient is clipped",
            cause=label_at(user_stack(), "gets 0 parameters"),
            fix="keep the parameters in a list, or call `parameters()` again for each clip",
        )

    @on(BackwardEnded)
    @early
    def note_pass(self, _: BackwardEnded) -> None:
        for book in core.of_episode(Books).all:
            self._order[book] += "b"

    @on(BeforeUpdate)
    @early
    def misplaced(self, update: BeforeUpdate) -> Finding | None:
        book = core.of_episode(Books).of(update.optimizer)
        self._order[book] += "s"
        if not re.search(r"s(c+b+s){2}$", self._order[book]):
            return None
        return Finding(
            CLIP_WITHOUT_EFFECT,
            "the gradients are clipped between a step and the next backward pass, so every step uses them unclipped",
            cause=label_at(self._clipped[book], "clips gradients that are used already, or cleared"),
            symptom=label_at(book.stepped, "uses the unclipped ones"),
            fix="clip after `backward()` and before `step()`",
        )


class LossScale:
    def __init__(self) -> None:
        self._scaler: Any = None
        """The scaler of the gradients that are there now."""
        self._has_scaled = False
        self._clip: tuple[float, Stack, str] | None = None
        self._found: Finding | None = None
        self._hooked = 0
        self._passes: Counter[Stack] = Counter()
        self._lost: defaultdict[Stack, list[float]] = defaultdict(list)
        """For each line's float16 result, and each pass, the share of its gradient that underflowed."""

    @on(OptimizerCreated)
    def forget_scaler(self, _: OptimizerCreated) -> None:
        """An opening ends within a scaler's step, so the next one would take its scale for still there."""
        self._scaler = self._clip = None

    @on(LossScaled)
    @early
    def note_scaler(self, scaled: LossScaled) -> None:
        self._scaler, self._has_scaled = scaled.scaler, True

    @on(Clipped)
    @early
    def note_clip(self, clip: Clipped) -> None:
        scaled = [each for each in _holders_of(clip.parameters) if self._scaler and is_still_scaled(self._scaler, each)]
        if scaled and _is_limit(clip.limit):
            scene = Scene.here()
            scaler, optimizer = scene.name_in_scope(self._scaler), scene.name_in_scope(scaled[0])
            self._clip = clip.limit, scene.stack, f"{scaler}.unscale_({optimizer})" if scaler and optimizer else ""

    @on(ScalerStepped)
    @early
    def weigh_clip(self, stepped: ScalerStepped) -> None:
        if self._clip and is_readable(scale := loss_scale_of(stepped.scaler)) and scale is not None:
            with measuring():
                read_later(functools.partial(self._judge_clip, *self._clip), scale.clone())
        self._scaler = self._clip = None

    def _judge_clip(self, limit: float, stack: Stack, unscale: str, scale: float) -> None:
        if limit * LEAST_FACTOR <= scale:
            self._found = Finding(
                SCALED_GRADIENTS,
                f"gradients are clipped while they carry the loss scale of {scale:,.0f}, "
                f"so the limit of {limit:g} acts as {limit / scale:.1e}",
                cause=label_at(stack, "clips scaled gradients"),
                fix=f"call `{unscale or 'scaler.unscale_(optimizer)'}` before clipping",
                edits=statements.add_before(stack, unscale) if unscale else [],
            )

    @on(Review)
    def clipped_while_scaled(self, _: Review) -> Finding | None:
        return self._found

    @on(BeforeUpdate)
    @early
    def stepped_while_scaled(self, update: BeforeUpdate) -> Finding | None:
        scaler, optimizer = self._scaler, update.optimizer
        if scaler is None or core.of_episode(Books).latest.is_excused or not is_still_scaled(scaler, optimizer):
            return None
        scene = Scene.here()
        if scene.selves(torch.amp.GradScaler) or not scene.name_of(optimizer):
            return None
        return Finding(
            SCALED_GRADIENTS,
            "the optimizer steps on gradients that still carry the loss scale, and no overflow is looked for",
            cause=label_at(scene.stack, "goes past the scaler"),
            fix="call `scaler.step(optimizer)` and `scaler.update()` instead",
        )

    @on(Traced)
    @early
    def watch_half_result(self, call: Traced) -> None:
        result = call.result
        if self._has_scaled or self._hooked >= MOST_LAYERS or not _has_weights(call):
            return
        if is_readable(result) and result.dtype == torch.float16 and (node := node_of(result)):
            self._hooked += 1
            node.register_prehook(functools.partial(self._measure, user_stack()))

    @contained
    def _measure(self, stack: Stack, gradients: tuple[Tensor | None, ...]) -> None:
        def note(largest: float, tiny: float, zeros: float) -> None:
            """Beside larger gradients, a zero may be a mask's."""
            self._lost[stack].append(tiny if largest < LEAST_NORMAL else (tiny - zeros) / (1 - zeros))

        with measuring():
            if not self._has_scaled and (gradient := gradients[0]) is not None and is_readable(gradient):
                largest = by_blocks(lambda part: part.abs().max(), gradient).max()
                tiny = share_of(gradient, lambda part: part.abs() < FEW_BITS)
                read_later(note, largest, tiny, share_of(gradient, lambda part: part == 0))

    @on(BackwardEnded)
    @early
    def note_pass(self, _: BackwardEnded) -> None:
        self._passes[core.of_episode(Books).latest.stack] += self._hooked > 0
        self._hooked = 0

    @on(Review)
    def unscaled_half(self, review: Review) -> Finding | None:
        if self._has_scaled or not self._lost or not review.is_ripe or core.steps_done() < 3:
            return None
        cause = label_at(self._passes.most_common(1)[0][0], "has no loss scale")
        fix = "scale the loss with `torch.amp.GradScaler`, or compute in bfloat16"
        for stack, shares in self._lost.items():
            if len(shares) >= 3 and (share := sum(shares) / len(shares)) >= LEAST_LOST:
                message = f"{share:.0%} of a layer's float16 gradients underflow, because the loss is not scaled"
                trail = labels(label_at(stack, "gets gradients of zero, or of at most three bits"))
                return Finding(GRADIENTS_UNDERFLOW, message, cause, fix, trail=trail)
        return Finding(NO_LOSS_SCALE, "gradients are computed in float16 with no GradScaler", cause, fix)


def _has_weights(call: Traced) -> bool:
    tensors = call.operands if call.module is None else call.module.parameters(recurse=False)
    return any(isinstance(each, torch.nn.Parameter) and each.requires_grad for each in tensors)


def _holders_of(parameters: list[Tensor]) -> list[torch.optim.Optimizer]:
    given = set(map(id, parameters))
    return [each for each in all_optimizers() if not given.isdisjoint(map(id, parameters_of(each)))]


def _is_limit(limit: object) -> bool:
    """Whether the call is meant to clip, and not only to return the norm."""
    return isinstance(limit, int | float) and math.isfinite(limit) and limit < 1e6
