"""A book for each optimizer: which backward pass gave each weight a gradient, and what became of it.

It goes by the gradients' norms, so it holds however they are made and cleared. The norms arrive with the next reading,
in the order in which they were taken.
"""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from torchsan.checks.check import on
from torchsan.checks.training.layers import Layers
from torchsan.checks.training.opening import Opening, Review, early, early_or_sampled, has_values, sees_calls
from torchsan.numeric.measure import start_norms
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.loop import Backward, BackwardEnded, BeforeUpdate, CompiledStep, StepByHand, Traced, ZeroGrad
from torchsan.probe.loop.optimizers import StepCount, all_optimizers, history_of, parameters_of, step_count_of
from torchsan.probe.loop.readings import Readings
from torchsan.probe.values import leaves_of, nodes_of
from torchsan.runlog import Kind

MOST_BOOKS, MOST_NAMES_LOGGED = 64, 1000


@dataclass(eq=False)
class Pass:
    stack: Stack
    step: int = 0
    is_used: bool = False
    is_excused: bool = False
    """The script took or set its gradients, or may have, or they were not finite."""
    is_hooked: bool = False


@dataclass(eq=False)
class Weight:
    name: str
    shape: tuple[int, ...]
    is_in_model: bool
    norm: float = 0.0
    waiting: list[Pass] = field(default_factory=list)
    """The passes in its gradient that no update has used."""
    is_spent: bool = False
    """Its gradient holds one that an update has used."""
    reuses: int = 0
    updates: int = 0
    """Those that found a gradient, if only of zeros."""
    has_gradient: bool = False
    has_learned: bool = False
    is_written: bool = False
    """The script updates it by hand, as it does a codebook or a momentum encoder."""


class Update(NamedTuple):
    passes: list[Pass]
    cleared: Stack
    """The line that cleared gradients between one of the passes and the update."""


class Book:
    def __init__(self, optimizer: Optimizer | None) -> None:
        self.optimizer = weakref.ref(optimizer) if optimizer else lambda: None
        self.kind = f"`{type(optimizer).__name__}`" if optimizer else "the update"
        self.created = history_of(optimizer).created if optimizer else ()
        self.weights: dict[int, Weight] = {}
        self.passes: list[Pass] = []
        """Those since the last update."""
        self.updates: list[Update] = []
        self.count = step_count_of(optimizer) if optimizer else StepCount()
        self.steps_unseen = False
        """It steps within compiled code."""
        self.stepped: Stack = ()
        self.name: str | None = None
        """What the line that steps calls the optimizer."""
        self.cleared: Stack = ()
        self.is_fresh = False
        """Nothing has used or cleared the gradients since the last backward pass."""

    @property
    def steps(self) -> int:
        return self.count.steps

    def look(self, tensors: list[Tensor], receiver: Callable[[list[tuple[Weight, float | None]]], None]) -> None:
        """Give the receiver each weight's record and the norm of its gradient, at the next reading."""
        records, gradients = [], {}
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf:
                if (weight := self.weights.get(id(tensor))) is None:
                    layers, shape = core.of_episode(Layers), () if tensor.is_nested else tuple(tensor.shape)
                    weight = Weight(layers.name_of(tensor), shape, layers.holder_of(tensor) is not None)
                    self.weights[id(tensor)] = weight
                records.append(weight)
                if tensor.grad is not None:
                    weight.has_gradient, gradients[weight] = True, tensor.grad
        if has_values():
            norms = start_norms(list(gradients.values()))
            core.of_episode(Readings).hand_in(norms.vectors, _matching(records, list(gradients), norms, receiver))

    def before_pass(self, norms: list[tuple[Weight, float | None]]) -> None:
        for weight, norm in norms:
            weight.is_spent &= bool(norm) and norm == weight.norm
            weight.norm, weight.waiting = norm or 0.0, weight.waiting if norm else []

    def after_pass(self, this: Pass, norms: list[tuple[Weight, float | None]]) -> None:
        reached = [(weight, norm) for weight, norm in norms if norm and norm != weight.norm]
        for weight, norm in reached:
            weight.norm = norm
            weight.waiting.append(this)
            this.is_excused |= not math.isfinite(norm)
        self.passes += [this] if reached else []

    def update(self, cleared: Stack, norms: list[tuple[Weight, float | None]]) -> None:
        for weight, norm in norms:
            for each in weight.waiting if norm else ():
                each.is_used = True
            weight.reuses += bool(norm and weight.is_spent and weight.waiting)
            weight.updates += norm is not None
            weight.has_learned |= bool(norm)
            weight.norm, weight.is_spent, weight.waiting = norm or 0.0, bool(norm), []
        self.updates += [Update(self.passes, cleared)] if self.passes else []
        self.passes = []


def _matching(records: list[Weight], measured: list[Weight], norms: Any, receiver: Any) -> Callable[..., None]:
    def receive(values: list[float]) -> None:
        known = dict(zip(measured, norms.arrange(values), strict=True))
        receiver([(weight, known.get(weight)) for weight in records])

    return receive


class Books:
    def __init__(self) -> None:
        self.by_hand = Book(None)
        self.all = [self.by_hand]
        self.latest = Pass(())
        self._books: weakref.WeakKeyDictionary[Optimizer, Book] = weakref.WeakKeyDictionary()
        self._tally: object = None
        self._has_hooks = False
        """The script hooks the backward pass, and may run one only for what the hooks get."""

    def of(self, optimizer: Optimizer) -> Book:
        if optimizer not in self._books:
            self._books[optimizer] = Book(optimizer)
            self.all += [self._books[optimizer]][: MOST_BOOKS - len(self.all)]
        return self._books[optimizer]

    def records_of(self, tensor: Tensor) -> list[Weight]:
        return [book.weights[id(tensor)] for book in self._books.values() if id(tensor) in book.weights]

    def _holdings(self, backward: Backward) -> list[tuple[Book, list[Tensor]]]:
        held = [(self.of(optimizer), parameters_of(optimizer)) for optimizer in all_optimizers()]
        return held or [(self.by_hand, leaves_of(backward.outputs))]

    @on(Backward)
    @early
    def before_pass(self, backward: Backward) -> None:
        self.latest.is_excused |= not sees_calls()
        self._has_hooks |= any(node.name() == "BackwardHookFunctionBackward" for node in nodes_of(backward.outputs))
        self.latest = Pass(user_stack(), core.steps_done(), is_hooked=self._has_hooks)
        for book, tensors in self._holdings(backward):
            book.look(tensors, book.before_pass)

    @on(BackwardEnded)
    @early
    def after_pass(self, ended: BackwardEnded) -> None:
        for book, tensors in self._holdings(ended.backward):
            book.is_fresh = True
            book.look(tensors, functools.partial(book.after_pass, self.latest))

    @on(Traced)
    def note_access(self, call: Traced) -> None:
        self._has_hooks |= call.name == "register_hook"
        if call.name == "grad" and not (call.writes and len(call.operands) == 1):
            self.latest.is_excused = True
            for weight in self.records_of(call.operands[0]) if call.writes else ():
                weight.reuses = -1  # The script makes this gradient itself.

    @on(ZeroGrad)
    @early
    def note_clearing(self, event: ZeroGrad) -> None:
        owner = event.owner
        cleared = set(map(id, parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()))
        for book in self._books.values():
            if book.is_fresh and not cleared.isdisjoint(book.weights):
                book.is_fresh, book.cleared = False, user_stack()

    @on(BeforeUpdate)
    @early_or_sampled
    def before_update(self, event: BeforeUpdate) -> None:
        book, tensors = self.of(event.optimizer), parameters_of(event.optimizer)
        if not book.stepped:
            scene = Scene.here()
            book.stepped, book.name = scene.stack, scene.name_of(event.optimizer)
        if not core.of_episode(Opening).is_open:
            tensors = [each for each in tensors if not getattr(book.weights.get(id(each)), "has_learned", False)]
        book.look(tensors, functools.partial(book.update, book.cleared))
        book.is_fresh, book.cleared = False, ()

    @on(CompiledStep)
    def note_compiled_step(self, step: CompiledStep) -> None:
        self.of(step.optimizer).steps_unseen = True

    @on(StepByHand)
    @early
    def update_by_hand(self, _: StepByHand) -> None:
        book = self.by_hand
        book.count.steps, book.stepped = book.steps + 1, user_stack()
        core.of_episode(Readings).hand_in(
            [], lambda _: book.update((), [(weight, weight.norm) for weight in book.weights.values()])
        )

    @on(Review)
    def log_tally(self, _: Review) -> None:
        """Tell the verdict which parameters have learned."""
        weights = {key: each for book in self.all if book.steps for key, each in book.weights.items()}
        learned = {key for book in self.all for key, each in book.weights.items() if each.has_learned}
        others = [each.name for key, each in weights.items() if key not in learned][:MOST_NAMES_LOGGED]
        if learned and self._tally != (tally := (len(learned), others)):
            self._tally = tally
            core.current.log.write(Kind.LEARNED, count=len(learned), others=others)
