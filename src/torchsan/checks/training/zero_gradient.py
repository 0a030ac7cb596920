"""A layer is in the graph, and its gradient is exactly zero in every step."""

import functools

from torch import Tensor

from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training.books import Books, Weight
from torchsan.checks.training.layers import Layers, listed
from torchsan.checks.training.marks import operation_of
from torchsan.checks.training.opening import RIPE, STEPS, Review, early, is_looking, is_readable, measuring, read_later
from torchsan.compat.graphs import node_of
from torchsan.findings import Finding
from torchsan.findings.rules.training import ZERO_GRADIENT
from torchsan.numeric.weight_edits import edit_of
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import BeforeUpdate, Traced
from torchsan.probe.guard import contained
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.loop.readings import Readings
from torchsan.probe.values import has_nonzero, leaves_of

MOST_HOOKS = 2000


class ZeroGradient:
    def __init__(self) -> None:
        self._suspects: dict[Weight, int] = {}
        """The matrices that have had only zeros so far, each with the id of its layer."""
        self._living: set[int] = set()
        self._zeroed: dict[Weight, Stack] = {}
        self._stopped: Stack = ()
        """The call that gets a gradient, and passes on only zeros."""
        self._muted: set[Weight] = set()
        self._hooks = 0

    @on(BeforeUpdate)
    @early
    def note_suspects(self, update: BeforeUpdate) -> None:
        book, layers = core.of_episode(Books).of(update.optimizer), core.of_episode(Layers)
        for tensor in parameters_of(update.optimizer):
            weight, holder = book.weights.get(id(tensor)), layers.holder_of(tensor)
            if weight is None or holder is None or len(weight.shape) < 2 or not weight.has_gradient:
                continue
            if weight.norm or weight.has_learned:
                self._living.add(id(holder))
                self._suspects.pop(weight, None)
            elif weight not in self._suspects and is_readable(tensor) and tensor.is_floating_point():
                self._suspects[weight] = id(holder)
                self._note_if_zero(weight, tensor, (edit.site,) if (edit := edit_of(tensor)) else ())

    @on(BeforeUpdate)
    @bus.only_while(lambda self: is_looking() or (self._suspects and core.steps_done() < RIPE))
    def follow_suspects(self, update: BeforeUpdate) -> None:
        """Look in every step, since a rare label may give a layer its gradient in none of the sampled ones."""
        if self._suspects and core.steps_done() < RIPE and core.of_episode(Readings).can_read():
            weights = core.of_episode(Books).of(update.optimizer).weights
            with measuring():
                for tensor in parameters_of(update.optimizer):
                    weight, gradient = weights.get(id(tensor)), tensor.grad
                    if weight and weight in self._suspects and gradient is not None and is_readable(gradient):
                        read_later(functools.partial(self._clear, weight), has_nonzero(gradient))

    def _clear(self, weight: Weight, has_gradient: float) -> None:
        if has_gradient:
            weight.has_learned = True
            self._suspects.pop(weight, None)

    def _note_if_zero(self, weight: Weight, tensor: Tensor, edited: Stack) -> None:
        stack = edited or core.of_episode(Layers).birth_of(tensor).stack
        with measuring():
            read_later(lambda has_values: has_values or self._zeroed.setdefault(weight, stack), has_nonzero(tensor))

    @on(Traced)
    @early
    def watch_call(self, call: Traced) -> None:
        if not self._suspects or (node := node_of(call.result)) is None:
            return
        if operation_of(call) == "mul" and any(type(each) in (int, float) and each == 0 for each in call.args):
            books = core.of_episode(Books)  # A term that is switched off, or that only keeps DDP content.
            self._muted.update(weight for leaf in leaves_of([call.result]) for weight in books.records_of(leaf))
        elif self._hooks < MOST_HOOKS:
            self._hooks, stack = self._hooks + 1, user_stack()
            node.register_hook(lambda passed, given: self._compare(stack, passed, given))

    @contained
    def _compare(self, stack: Stack, passed: tuple[Tensor, ...], given: tuple[Tensor, ...]) -> None:
        def note(*are_alive: float) -> None:
            if are_alive[0] and not any(are_alive[1:]):
                self._stopped = self._stopped or stack

        with measuring():
            if is_readable(given[0]) and (readable := list(filter(is_readable, passed))):
                read_later(note, *map(has_nonzero, (given[0], *readable)))

    @on(Review)
    def dead(self, review: Review) -> Finding | None:
        suspects = [each for each, layer in self._suspects.items() if layer not in self._living and review.is_ripe]
        dead = [each for each in suspects if each.updates >= STEPS and not each.has_learned and each not in self._muted]
        zeroed = [self._zeroed[each] for each in dead if each in self._zeroed]
        if not dead or not (zeroed or self._stopped):
            return None
        return Finding(
            ZERO_GRADIENT,
            f"the gradient of {listed([each.name for each in dead])} was exactly zero in all "
            f"{dead[0].updates} steps that were looked at",
            cause=label_at(zeroed[0], "starts at zero, and so does what it is multiplied with")
            if zeroed
            else label_at(self._stopped, "gets a gradient, and passes on only zeros"),
            fix="start only one factor of a product at zero" if zeroed else "make this result depend on its input",
        )
