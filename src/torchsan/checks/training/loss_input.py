"""A loss gets logits where it expects logits, and log-probabilities of its classes where it expects those."""

import ast
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan.checks import edits
from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training import statements
from torchsan.checks.training.layers import place_of
from torchsan.checks.training.marks import Marks, computes
from torchsan.checks.training.opening import Review, early, is_readable, measuring, read_later
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.training import WRONG_LOSS_INPUT
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import LossCalled, Traced
from torchsan.probe.values import by_blocks

RANGES = {"softmax": (0, 1), "sigmoid": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf), "logsoftmax": (-math.inf, 0)}
RESHAPING = (
    *("view", "reshape", "flatten", "Flatten", "contiguous", "squeeze", "unsqueeze", "permute", "transpose"),
    *("__getitem__", "float", "to", "clone", "clamp"),
)
EXPECT_LOGITS = {
    "cross_entropy": ("softmax", "sigmoid"),
    "binary_cross_entropy_with_logits": ("softmax", "sigmoid", "relu"),
    "multilabel_soft_margin_loss": ("sigmoid",),
    "log_softmax": ("softmax",),
    "LogSoftmax": ("softmax",),
    "logsumexp": ("softmax",),  # As `Categorical(logits=...)` calls it.
}
EXPECT_LOGARITHMS = ("nll_loss", "kl_div", "ctc_loss")


class Squash(NamedTuple):
    """A function with a limited range, whose result has only been reshaped since."""

    kind: str
    stack: Stack
    is_function: bool
    inner: "Squash | None"
    """The one whose result it was applied to."""


class LossInput:
    def __init__(self) -> None:
        self._marks = Marks[Squash]()
        self._found: Finding | None = None

    @on(Traced)
    @early
    def follow(self, call: Traced) -> Finding | None:
        if not call.operands or not computes(call) or not getattr(call.result, "requires_grad", False):
            return None
        kind, earlier = call.name.lower().replace("_", ""), self._marks.of(call.operands[:1])
        if kind in RANGES:
            inner = next(iter(earlier), None)
            self._marks.put(call.result, [Squash(kind, place_of(call), call.module is None, inner)])
        elif call.writes:
            self._marks.drop(call.result)
        elif call.name in RESHAPING:
            self._marks.put(call.result, earlier)
        return _squashed_twice(call.name, earlier) if kind in ("logsoftmax", "logsumexp") else None

    def squash_of(self, tensor: Tensor) -> Squash | None:
        return next(iter(self._marks.of([tensor])), None)

    @on(LossCalled)
    @early
    def wrong_input(self, loss: LossCalled) -> Finding | None:
        given = loss.args[0] if loss.args else loss.kwargs.get("input")
        if not isinstance(given, Tensor) or not given.requires_grad:
            return None
        marks = self._marks.of([given])
        if found := _squashed_twice(loss.name, marks):
            return found
        for outer in marks if loss.name == "binary_cross_entropy" else ():
            if outer.kind == "sigmoid" and outer.inner and outer.inner.kind in ("softmax", "sigmoid", "relu"):
                return _never_negative(outer.inner, outer.stack)
        is_lookup = loss.name == "nll_loss" and loss.kwargs.get("reduction") == "none"
        if is_readable(given) and given.dim() > 1 and given.size(1) > 1 and not is_lookup:
            with measuring():
                if loss.name in EXPECT_LOGARITHMS:
                    read_later(
                        functools.partial(self._judge_range, loss.name, user_stack()), given.amin(), given.amax()
                    )
                elif loss.name == "cross_entropy":
                    gap = gap_of_sums(given, 1, torch.float32)
                    read_later(functools.partial(self._judge_sums, user_stack()), given.amin(), gap)
        return None

    def _judge_range(self, name: str, stack: Stack, low: float, high: float) -> None:
        if high > 0.01:
            kind = "probabilities" if low >= 0 and high <= 1 else "raw scores"
            self._found = Finding(
                WRONG_LOSS_INPUT,
                f"`{name}` expects log-probabilities, which are never above 0, and gets {kind} up to {high:.2f}",
                cause=label_at(stack, f"gets {kind}"),
                fix="give it `log_softmax` of the scores" + ", or use `cross_entropy`" * (name == "nll_loss"),
            )

    def _judge_sums(self, stack: Stack, low: float, gap: float) -> None:
        if low > 0 and gap < 1e-3:
            self._found = Finding(
                WRONG_LOSS_INPUT,
                "`cross_entropy` expects logits, and gets probabilities: every row sums to 1",
                cause=label_at(stack, "applies a softmax to them"),
                fix="give it the logits, or give `nll_loss` the logarithm of the probabilities",
            )

    @on(Review)
    def wrong_values(self, _: Review) -> Finding | None:
        return self._found


def gap_of_sums(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return how far from 1 a sum along the dimension is, at most."""
    rows = tensor.movedim(dim, -1)
    return by_blocks(lambda part: (part.sum(-1, dtype=dtype) - 1).abs().max(), rows, keeps_rows=True).max()


def _squashed_twice(name: str, marks: frozenset[Squash]) -> Finding | None:
    squash = next((each for each in marks if each.kind in EXPECT_LOGITS.get(name, ())), None)
    if squash is None:
        return None
    if squash.kind == "relu":
        return _never_negative(squash, user_stack())
    return Finding(
        WRONG_LOSS_INPUT,
        f"`{name}` expects logits and gets the result of a {squash.kind}: as these lie between 0 and 1, "
        "the model can never be confident",
        cause=label_at(squash.stack, f"applies a {squash.kind}"),
        symptom=label_at(user_stack(), "squashes them a second time"),
        fix=f"give it the logits, and apply the {squash.kind} only where probabilities are needed",
        edits=_without_call(squash) if squash.is_function and squash.stack else [],
    )


def _never_negative(squash: Squash, sigmoid: Stack) -> Finding:
    return Finding(
        WRONG_LOSS_INPUT,
        f"the loss takes the sigmoid of the result of a {squash.kind}: as that is never negative, "
        "no probability can fall below 0.5",
        cause=label_at(squash.stack, f"applies a {squash.kind}"),
        symptom=label_at(sigmoid, "applies a sigmoid to it"),
        fix=f"leave this {squash.kind} out",
        edits=_without_call(squash) if squash.is_function and squash.stack else [],
    )


def _without_call(squash: Squash) -> list[Edit]:
    """Turn `F.softmax(x, 1)` or `x.softmax(1)` into `x`."""
    site = squash.stack[0]
    call = source.call_at(site)
    if call is None or source.called_name(call) != squash.kind or not isinstance(call.func, ast.Attribute):
        return []
    is_method = not call.args or isinstance(call.args[0], ast.Constant | ast.UnaryOp)
    kept: Any = call.func.value if is_method else call.args[0]
    text = edits.text_of(site, kept)
    match source.enclosing(site, ast.stmt):
        case ast.Assign(targets=[ast.Name(id=name)], value=value) if value is call and name == text:
            return statements.remove(squash.stack)
    is_atom = isinstance(kept, ast.Name | ast.Call | ast.Attribute | ast.Subscript)
    return edits.replace(site, source.start_of(call), source.end_of(call), text if is_atom else f"({text})")
