"""A loss's targets are encoded as it expects, and lie where the prediction can reach them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training.loss_input import RANGES, LossInput, Squash, gap_of_sums
from torchsan.checks.training.opening import Review, early, is_readable, measuring, read_later
from torchsan.findings import Finding
from torchsan.findings.rules.training import WRONG_TARGET
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import LossCalled
from torchsan.probe.values import by_blocks, share_of

DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
CTC_ARGUMENTS = ("log_probs", "targets", "input_lengths", "target_lengths", "blank")
MARGIN, LEAST_SHARE = 0.25, 0.1
"""Resizing and noise carry some targets a little out of their range."""
Judge = Callable[..., Finding | None]


class Targets:
    def __init__(self) -> None:
        self._verdicts: dict[Stack, list[Finding | None]] = {}
        """What was wrong in each call of a line. One odd batch is no mistake."""

    @on(LossCalled)
    @early
    def note_loss(self, loss: LossCalled) -> None:
        named = dict(zip(("input", "target"), loss.args, strict=False)) | loss.kwargs
        given: Any = named.get("input")
        target: Any = named.get("target")
        is_masked = named.get("reduction") == "none" or (named.get("weight") is not None and "binary" in loss.name)
        if is_masked or not (is_readable(given) and is_readable(target) and loss.loss.requires_grad):
            return
        squash = core.of_episode(LossInput).squash_of(given)
        if loss.name == "cross_entropy" and given.dim() > 1 and len(given) > 1 and given.size(1) == 1:
            self._judge(functools.partial(_one_class, list(given.shape)))
        elif loss.name == "cross_entropy" and not target.is_floating_point():
            self._judge(lambda _: None)
        elif target.is_floating_point():
            is_swapped = target.requires_grad and not given.requires_grad
            with measuring():
                if loss.name == "cross_entropy":
                    judge = functools.partial(_no_distribution, list(given.shape), is_swapped)
                    gaps = (gap_of_sums(target, dim) for dim in (min(1, target.dim() - 1), -1))
                    has_fractions = by_blocks(lambda part: part.frac().any(), target).any()
                    self._judge(judge, *gaps, target.amin(), by_blocks(Tensor.all, target).all(), has_fractions)
                elif loss.name == "binary_cross_entropy_with_logits":
                    self._judge(functools.partial(_no_probability, is_swapped), target.amin(), target.amax())
                elif loss.name in DISTANCES and squash and not target.requires_grad:
                    low, high = RANGES[squash.kind]
                    outside = share_of(target, lambda part: (part < low - MARGIN) | (part > high + MARGIN))
                    self._judge(functools.partial(_out_of_reach, squash), outside, target.amin(), target.amax())

    @on(LossCalled)
    @early
    def note_transcripts(self, loss: LossCalled) -> None:
        named = dict(zip(CTC_ARGUMENTS, loss.args, strict=False)) | loss.kwargs
        if loss.name == "ctc_loss" and is_readable(targets := named["targets"]) and targets.numel():
            with measuring():
                lengths = torch.as_tensor(named["target_lengths"], device=targets.device).reshape(-1, 1)
                ends = lengths if targets.dim() > 1 else lengths.sum()
                is_read = torch.arange(targets.size(-1), device=targets.device) < ends
                blank = named.get("blank", 0)
                self._judge(functools.partial(_blank_in_targets, blank), ((targets == blank) & is_read).sum().float())

    def _judge(self, judge: Judge, *scalars: Tensor) -> None:
        verdicts = self._verdicts.setdefault(stack := user_stack(), [])
        if scalars:
            read_later(lambda *values: verdicts.append(judge(stack, *values)), *scalars)
        else:
            verdicts.append(judge(stack))

    @on(Review)
    def wrong_target(self, _: Review) -> Finding | None:
        return next((each[0] for each in self._verdicts.values() if len(each) >= 3 and all(each)), None)


def _one_class(shape: list[int], stack: Stack) -> Finding:
    return Finding(
        WRONG_TARGET,
        f"`cross_entropy` gets scores of shape {shape}: with only one class, the loss is 0 whatever they are",
        cause=label_at(stack, "takes dimension 1 for the classes"),
        fix="use `binary_cross_entropy_with_logits` for one score, or give the model a score for each class",
    )


def _blank_in_targets(blank: int, stack: Stack, count: float) -> Finding | None:
    if not count:
        return None
    return Finding(
        WRONG_TARGET,
        f"{count:.0f} of the labels that `ctc_loss` gets are its blank, {blank}, which can never be predicted",
        cause=label_at(stack, "gets these targets"),
        fix="give the blank a class of its own, and leave padding out of `target_lengths`",
    )


def _no_distribution(
    shape: list[int], is_swapped: bool, stack: Stack, gap: float, last_gap: float, low: float, *flags: float
) -> Finding | None:
    """Targets with several ones, or with ones that rewards have weighted, are meant."""
    has_no_zero, has_fractions = flags
    if low < -0.01 and has_no_zero:
        what, fix = f"raw scores down to {low:.2f}", "give it their softmax"
    elif gap > 0.01 > last_gap and shape[1:2] != shape[-1:]:
        what, fix = f"{shape} with the classes last", "move the classes of both arguments to dimension 1"
    elif gap > 0.01 and len(shape) == 1 and not has_fractions:
        what = f"{shape[0]} labels, which it takes for the classes of one sample"
        fix = "use `binary_cross_entropy_with_logits`, or give it a score for each class and integer labels"
    else:
        return None
    message = f"`cross_entropy` expects float targets to be probabilities along dimension 1, and gets {what}"
    return _at_loss(message, stack, fix, is_swapped)


def _no_probability(is_swapped: bool, stack: Stack, low: float, high: float) -> Finding | None:
    if not (low < -MARGIN or high > 1 + MARGIN):
        return None
    message = (
        f"`binary_cross_entropy_with_logits` gets targets from {low:.3g} to {high:.3g}: "
        "outside 0 to 1, the loss falls without end"
    )
    return _at_loss(message, stack, "bring the targets to 0 to 1, and mask those that are to be ignored", is_swapped)


def _at_loss(message: str, stack: Stack, fix: str, is_swapped: bool) -> Finding:
    cause = label_at(stack, "gets the prediction as its target" if is_swapped else "gets these targets")
    return Finding(WRONG_TARGET, message, cause, "pass the prediction first" if is_swapped else fix)


def _out_of_reach(squash: Squash, stack: Stack, share: float, low: float, high: float) -> Finding | None:
    if not share >= LEAST_SHARE:
        return None
    return Finding(
        WRONG_TARGET,
        f"the targets run from {low:.3g} to {high:.3g}, and a {squash.kind} cannot reach {share:.0%} of them",
        cause=label_at(squash.stack, "keeps the prediction between {:g} and {:g}".format(*RANGES[squash.kind])),
        symptom=label_at(stack, "compares it with them"),
        fix=f"leave the {squash.kind} out, or scale the targets to its range",
    )
