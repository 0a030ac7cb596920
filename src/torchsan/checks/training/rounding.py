"""Updates of 16-bit weights, or of their average, round to nothing."""

import weakref
from collections import defaultdict

import torch
from torch import Tensor, nn

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.checks.training.books import Book, Books
from torchsan.checks.training.marks import operation_of
from torchsan.checks.training.opening import Review, early, early_or_sampled, is_readable, measuring, read_later
from torchsan.findings import Finding
from torchsan.findings.rules.training import UPDATES_ROUND_AWAY
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import Backward, BeforeUpdate, Step, Swapping, Traced
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.loop.progress import thread
from torchsan.probe.tensors.origins import storage_of
from torchsan.probe.values import tensors_given

HALVES = (torch.float16, torch.bfloat16)
MOST_TENSORS, MOST_ELEMENTS, LEAST_LOST = 16, 1024, 0.8


def _sample(tensors: list[Tensor]) -> Tensor:
    """Copy some elements of each tensor into one vector."""
    parts = (each.reshape(-1)[:: max(each.numel() // MOST_ELEMENTS, 1)] for each in tensors)
    return torch.cat([part.to(tensors[0].dtype) for part in parts])


def _some(tensors: list[Tensor]) -> list[Tensor]:
    alike = [each for each in tensors if each.get_device() == tensors[0].get_device()]
    return alike[:: max(len(alike) // MOST_TENSORS, 1)]


class Shares(list[float]):
    """For each update that was looked at, the share of the elements that should have moved and did not."""

    def measure(self, is_due: Tensor, before: Tensor, after: Tensor) -> None:
        read_later(self._note, is_due.sum(), (is_due & (before == after)).sum())

    def _note(self, due: float, stuck: float) -> None:
        self.extend([stuck / due] if due else [])

    @property
    def is_stuck(self) -> bool:
        return len(self) >= 3 and min(self[-3:]) >= LEAST_LOST


class Rounding:
    def __init__(self) -> None:
        self._cast: Stack = ()
        self._before: tuple[Tensor, Tensor] | None = None
        self._shares: defaultdict[Book, Shares] = defaultdict(Shares)
        self._rates: dict[Book, float] = {}

    @on(Traced)
    def note_cast(self, call: Traced) -> None:
        is_cast = call.name in ("to", "half", "bfloat16", "type") and getattr(call.result, "dtype", None) in HALVES
        if is_cast and isinstance(call.args[0], nn.Parameter) and call.args[0].dtype not in HALVES:
            self._cast = self._cast if torch.is_grad_enabled() else user_stack()

    @on(BeforeUpdate, Step)
    @early_or_sampled
    def compare(self, event: BeforeUpdate | Step) -> None:
        optimizer, before, self._before = event.optimizer, self._before, None
        if not type(optimizer).__module__.startswith("torch.optim"):  # Another may keep what it rounds away.
            return
        halves = [each for each in parameters_of(optimizer) if each.dtype in HALVES and each.dim() > 1]
        if not (weights := _some([each for each in halves if is_readable(each) and is_readable(each.grad)])):
            return
        book, group = core.of_episode(Books).of(optimizer), optimizer.param_groups[0]
        with measuring():
            if isinstance(event, Step) and before is not None:
                self._shares[book].measure(*before, _sample(weights))
            elif isinstance(event, BeforeUpdate) and isinstance(rate := group.get("lr"), float):
                is_warm = 0 < rate <= self._rates.get(book, rate) and rate >= 0.9 * group.get("initial_lr", rate)
                self._rates[book] = rate
                if is_warm:
                    self._before = (
                        _sample([each.grad for each in weights if each.grad is not None]) != 0,
                        _sample(weights),
                    )

    @on(Review)
    def rounded_away(self, review: Review) -> Finding | None:
        for book, shares in self._shares.items():
            if shares.is_stuck and review.is_ripe:
                cast = label_at(self._cast, "leaves the weights 16 bits")
                built = label_at(book.created, f"has a rate of {self._rates[book]:g}")
                return Finding(
                    UPDATES_ROUND_AWAY,
                    f"{shares[-1]:.0%} of the 16-bit weights that get a gradient are the same after the step",
                    cause=cast or built,
                    trail=labels(cast and built),
                    fix="keep the weights in float32, and compute in 16 bits under `torch.autocast`",
                )
        return None


class Average:
    """Finds 16-bit tensors that are written from the weights after each step, and measures how they follow."""

    def __init__(self) -> None:
        self._weights: list[weakref.ref[Tensor]] = []
        """Those that the latest calls have read."""
        self._owners: dict[int, weakref.ref[Tensor]] = {}
        self._pairs: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._written: dict[int, Stack] = {}
        self._before: tuple[Tensor, Tensor] | None = None
        self._shares = Shares()

    @on(Swapping)
    def forget(self, _: Swapping) -> None:
        self._weights, self._owners, self._pairs = [], {}, {}

    @on(Traced)
    @early
    def note_write(self, call: Traced) -> None:
        if thread.is_in_model or not core.steps_done() or call.module is not None:
            return
        books = core.of_episode(Books)
        self._weights = [weakref.ref(each) for each in call.operands if books.records_of(each)] or self._weights
        if call.name in ("data", "detach") and call.operands[0].dtype in HALVES:
            self._owners[id(storage_of(call.operands[0]))] = weakref.ref(call.operands[0])
        if not call.writes or operation_of(call) not in ("add", "sub", "lerp", "copy", "data"):
            return
        weights = [weight for each in self._weights if (weight := each()) is not None]
        for target, weight in zip(tensors_given([call.result]), weights, strict=False):
            if target.dtype in HALVES and target.shape == weight.shape and storage_of(target) is not storage_of(weight):
                owner = self._owners.get(id(storage_of(target)), weakref.ref(target))
                self._pairs[id(weight)], self._written[core.steps_done()] = (owner, id(weight)), user_stack()

    @on(Step, Backward)
    @early_or_sampled
    def compare(self, event: Step | Backward) -> None:
        before, self._before, self._weights = self._before, None, []
        if len(self._written) < 2:
            return
        held = {id(each): each for each in parameters_of(*all_optimizers())}
        pairs = {
            average: held[key]
            for owner, key in self._pairs.values()
            if (average := owner()) is not None and key in held
        }
        averages = _some([each for each, weight in pairs.items() if is_readable(each) and each.device == weight.device])
        with measuring():
            if averages and isinstance(event, Step):
                start = _sample(averages)
                self._before = start != _sample([pairs[each] for each in averages]).to(start.dtype), start
            elif averages and before is not None and before[1].shape == (after := _sample(averages)).shape:
                self._shares.measure(*before, after)

    @on(Review)
    def rounded_away(self, review: Review) -> Finding | None:
        if not review.is_ripe or not self._shares.is_stuck:
            return None
        return Finding(
            UPDATES_ROUND_AWAY,
            f"{self._shares[-1]:.0%} of the updates of a 16-bit average of the weights round to nothing",
            cause=label_at(next(reversed(self._written.values())), "adds less than 16 bits can hold"),
            fix="keep the average in float32",
        )
