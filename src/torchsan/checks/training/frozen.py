"""Weights that the script has frozen still move."""

import functools
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan.checks.check import on
from torchsan.checks.labels import label, label_at, labels
from torchsan.checks.training.books import Book, Books
from torchsan.checks.training.layers import Layers
from torchsan.checks.training.marks import operation_of
from torchsan.checks.training.opening import Review, early, early_or_sampled, is_readable, measuring, read_later
from torchsan.findings import Finding
from torchsan.findings.rules.training import FROZEN_WEIGHTS_MOVE
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.module_paths import describe_module, paths_in
from torchsan.probe.events.loop import Backward, BeforeUpdate, Swapping, Traced, ZeroGrad
from torchsan.probe.guard import contained
from torchsan.probe.loop.modules import assignment_of
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.loop.progress import Progress
from torchsan.probe.tensors.origins import storage_of
from torchsan.probe.values import by_blocks, has_nonzero, nodes_of

INERTIA = ("weight_decay", "momentum", "betas")
MASKING = ("setitem", "mul", "zero", "masked_fill", "index_fill", "fill")


class Held(NamedTuple):
    """Rows of a weight that the script keeps from the gradient, and their sums before a step."""

    weight: "weakref.ref[Tensor]"
    rows: Tensor
    sums: Tensor
    book: Book


class MaskedRows:
    def __init__(self) -> None:
        self._masked: dict[int, Stack] = {}
        """The weights whose gradients the script edits, with the line that does."""
        self._gradients: dict[int, int] = {}
        self._given: dict[tuple[int, int], Tensor] = {}
        """The rows to which this step's backward passes have given a gradient, by the weight's id and length."""
        self._held: dict[int, Held] = {}
        self._moves: Counter[int] = Counter()
        self._found: Finding | None = None

    @on(Traced)
    @early
    def note_mask(self, call: Traced) -> None:
        if call.name == "register_hook" or (call.name == "grad" and call.writes and len(call.operands) > 1):
            if isinstance(call.operands[0], nn.Parameter):  # The id of a passing tensor may become a weight's.
                self._masked[id(call.operands[0])] = user_stack()
        elif call.name == "grad" and is_readable(call.result):
            self._gradients[id(storage_of(call.result))] = id(call.operands[0])
        elif call.writes and operation_of(call) in MASKING and id(storage_of(call.operands[0])) in self._gradients:
            self._masked[self._gradients[id(storage_of(call.operands[0]))]] = user_stack()

    @on(Backward)
    @early
    def watch_rows(self, backward: Backward) -> None:
        """Judge the last step only now, since the script may have put the rows back after it."""
        with measuring():
            for key, held in self._held.items():
                if (
                    (weight := held.weight()) is not None
                    and is_readable(weight)
                    and weight.shape[:1] == held.rows.shape
                ):
                    moved = held.rows & (_row_sums(weight) != held.sums)
                    read_later(functools.partial(self._judge, key, held.book), moved.sum())
        self._gradients, self._held = {}, {}
        for node in nodes_of(backward.outputs) if self._masked else ():
            for position, (following, _) in enumerate(node.next_functions):
                if id(weight := getattr(following, "variable", None)) in self._masked:
                    node.register_hook(functools.partial(self._note_rows, id(weight), position))

    @on(Swapping)
    def forget(self, _: Swapping) -> None:
        self._held = {}

    @contained
    def _note_rows(self, key: int, position: int, gradients: tuple[Tensor, ...], _: Any) -> None:
        with measuring():
            if is_readable(gradients[position]) and gradients[position].dim():
                rows = _nonzero_rows(gradients[position])
                self._given[key, len(rows)] = rows | self._given.get((key, len(rows)), False)

    @on(BeforeUpdate)
    @early
    def note_held_rows(self, update: BeforeUpdate) -> None:
        book = core.of_episode(Books).of(update.optimizer)
        with measuring():
            for weight in parameters_of(update.optimizer):
                given = self._given.pop((id(weight), len(weight)), None) if self._given and weight.dim() > 1 else None
                if given is not None and weight.grad is not None and is_readable(weight.grad):
                    rows, sums = given & ~_nonzero_rows(weight.grad), _row_sums(weight)
                    self._held[id(weight)] = Held(weakref.ref(weight), rows, sums, book)

    def _judge(self, key: int, book: Book, moved: float) -> None:
        self._moves[key] += moved > 0
        if self._moves[key] >= 2 and self._found is None:
            self._found = Finding(
                FROZEN_WEIGHTS_MOVE,
                f"the script zeroes the gradient of rows of {book.weights[key].name}, "
                f"and {moved:.0f} of those move all the same",
                cause=label_at(book.created, "moves them by weight decay or momentum"),
                trail=labels(label_at(self._masked[key], "zeroes their gradient")),
                fix="give this parameter no weight decay, or copy the rows back after each step",
            )

    @on(Review)
    def still_move(self, _: Review) -> Finding | None:
        return self._found


class Frozen:
    def __init__(self) -> None:
        self._cleared: Stack = ()
        self._found: Finding | None = None

    @on(ZeroGrad)
    @early_or_sampled
    def note_clearing(self, _: ZeroGrad) -> None:
        self._cleared = user_stack()

    @on(BeforeUpdate)
    @early_or_sampled
    def attribute_set_on_module(self, update: BeforeUpdate) -> Finding | None:
        model = core.of_episode(Progress).model
        for path, module in paths_in(model, unwrap=True) if model is not None else ():
            if vars(module).get("requires_grad") is False and (site := assignment_of(module, "requires_grad")):
                held = set(map(id, parameters_of(update.optimizer)))
                weights = list(module.parameters())
                if weights and all(id(each) in held and each.grad is not None for each in weights):
                    return Finding(
                        FROZEN_WEIGHTS_MOVE,
                        f"{describe_module(module, path)} has `requires_grad = False`, "
                        f"and all {len(weights)} of its parameters are trained",
                        cause=label(site, "on a module, this is an attribute like any other"),
                        fix="call `requires_grad_(False)` on the module",
                    )
        return None

    @on(BeforeUpdate)
    @early_or_sampled
    def note_kept_gradient(self, update: BeforeUpdate) -> None:
        groups = (each for each in update.optimizer.param_groups if any(map(each.get, INERTIA)))
        for weight in (each for group in groups for each in group["params"] if not each.requires_grad):
            if weight.grad is not None and is_readable(weight.grad) and core.of_episode(Books).records_of(weight):
                name = core.of_episode(Layers).name_of(weight)
                with measuring():
                    return read_later(functools.partial(self._judge, name, user_stack()), has_nonzero(weight.grad))
        return None

    def _judge(self, name: str, stepped: Stack, has_gradient: float) -> None:
        if not has_gradient:  # Else it was frozen after the backward pass, for another optimizer's turn.
            self._found = Finding(
                FROZEN_WEIGHTS_MOVE,
                f"{name} is frozen and keeps a gradient of zeros, so momentum and weight decay go on moving it",
                cause=label_at(self._cleared or stepped, "leaves it a `.grad`"),
                symptom=label_at(stepped, "updates every parameter that has one"),
                fix="set `.grad = None` when you freeze a parameter, or clear with `set_to_none=True`",
            )

    @on(Review)
    def still_moves(self, _: Review) -> Finding | None:
        return self._found


def _row_sums(tensor: Tensor) -> Tensor:
    return by_blocks(lambda rows: rows.sum(1, dtype=torch.float64), tensor.reshape(len(tensor), -1), keeps_rows=True)


def _nonzero_rows(tensor: Tensor) -> Tensor:
    return by_blocks(lambda rows: rows.any(1), tensor.reshape(len(tensor), -1), keeps_rows=True)
