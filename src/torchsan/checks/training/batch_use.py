"""A loader's batches are all trained on, each with its own labels, and each with a mix of them."""

import dis
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, SequentialSampler

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.checks.training.marks import Marks, computes
from torchsan.checks.training.opening import Review, early, early_or_sampled, is_readable, measuring
from torchsan.checks.training.same_data import CLASSIFYING
from torchsan.compat.graphs import node_of
from torchsan.compat.internals import number_of_node
from torchsan.findings import Finding
from torchsan.findings.rules.training import CONSTANT_DATA, GRADIENTS_DROPPED, REPEATED_BATCHES, UNPAIRED_DATA
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_caller, user_stack
from torchsan.probe.events.loop import Backward, Batch, LossCalled, Traced
from torchsan.probe.loop.loaders import TrainingPass, creation_of
from torchsan.probe.loop.progress import Progress
from torchsan.probe.values import by_blocks, nodes_of, tensors_given, tensors_in

LEAST_ROWS, LEAST_BATCHES, LEAST_RESTARTS = 8, 4, 6


@dataclass(eq=False)
class Feed:
    """What has been seen of one DataLoader."""

    created: Stack
    is_in_order: bool
    order: list[int] = field(default_factory=list)
    """The first indices of its first pass."""
    labels: dict[int, dict[int, float | None]] = field(default_factory=dict)
    """For each tensor of a batch, and each step that was looked at, its only value, or None if it has several."""
    labelled: dict[int, Stack] = field(default_factory=dict)
    """The tensors of a batch that have been trained on as labels, each with the line of its loss."""
    firsts: list[tuple[int, list[float]]] = field(default_factory=list)
    """The step and the sums of each batch that was the first of its pass."""
    has_advanced: bool = False
    started: Stack = ()


class Part(NamedTuple):
    """One tensor of a batch, or what has been computed from it."""

    feed: Feed
    batch: object
    place: int


class BatchUse:
    def __init__(self) -> None:
        self._feeds: weakref.WeakKeyDictionary[DataLoader[Any], Feed] = weakref.WeakKeyDictionary()
        self._all: list[Feed] = []
        self._parts = Marks[Part]()
        self._pairs: Counter[tuple[Feed, Feed, Stack]] = Counter()
        """How often a loss has compared what comes from one loader with labels from another."""
        self._losses: dict[tuple[Feed, Stack], dict[object, int]] = {}
        """Since the last backward pass, the number of the node of each batch's loss."""
        self._labels: dict[int, tuple[Part, Stack]] = {}
        """The labels of those that classify, by that number."""
        self._skipped: dict[Stack, list[tuple[int, Stack]]] = {}

    @on(Batch)
    @early_or_sampled
    def note_batch(self, batch: Batch) -> None:
        loader = batch.loader
        if loader is None or not (created := creation_of(loader)) or not torch.is_grad_enabled():
            return
        if (feed := self._feeds.get(loader)) is None:
            is_in_order = type(loader.sampler) is SequentialSampler and loader.batch_size is not None
            feed = self._feeds[loader] = Feed(created, is_in_order and len(loader) > 1)
            self._all = [*self._all[-LEAST_ROWS:], feed]
        tensors, token = tensors_in(batch.batch), object()
        for place, tensor in enumerate(tensors):
            self._parts.put(tensor, [Part(feed, token, place)])
        if feed.is_in_order and all(is_readable(each) and each.is_cpu and not each.is_complex() for each in tensors):
            with measuring():
                _note_values(feed, tensors, batch.position)

    @on(TrainingPass)
    def note_order(self, this_pass: TrainingPass) -> None:
        if (loader := this_pass.loader()) is not None and creation_of(loader) and (feed := self._feeds.get(loader)):
            feed.order = feed.order or this_pass.first_indices[:LEAST_ROWS]

    @on(Traced)
    @early
    def follow(self, call: Traced) -> None:
        if computes(call) and (parts := self._parts.of(call.operands)):
            # Only the latest batches matter, and a running sum would gather them all.
            self._parts.put(call.result, parts if len(parts) <= LEAST_ROWS else ())

    @on(LossCalled)
    @early
    def note_loss(self, loss: LossCalled) -> None:
        given = tensors_given((*loss.args[:2], loss.kwargs.get("target")))
        if len(given) < 2 or (node := node_of(loss.loss)) is None:
            return
        inputs, targets, stack = self._parts.of(given[:1]), self._parts.of(given[1:2]), user_stack()
        if len(targets) != 1:
            return
        (target,) = targets
        self._losses.setdefault((target.feed, stack), {})[target.batch] = number_of_node(node)
        if loss.name in CLASSIFYING:
            self._labels[number_of_node(node)] = target, stack
            if len(feeds := {each.feed for each in inputs}) == 1 and target.feed not in feeds:
                self._pairs[feeds.pop(), target.feed, stack] += 1

    @on(Backward)
    @early
    def last_only(self, backward: Backward) -> Finding | None:
        """Find passes that each go through only the last of several batches' losses."""
        losses, given, self._losses, self._labels = self._losses, self._labels, {}, {}
        run = set(map(number_of_node, nodes_of(backward.outputs))) if losses else set()
        for part, stack in (given[each] for each in run.intersection(given)):
            part.feed.labelled[part.place] = stack
        for (_, stack), numbers in losses.items():
            *earlier, last = numbers.values()
            is_skipping = bool(earlier) and last in run and run.isdisjoint(earlier)
            self._skipped.setdefault(stack, []).append((len(numbers) if is_skipping else 0, user_stack()))
            if len(passes := self._skipped[stack]) == 3 and len(set(passes)) == 1 and is_skipping:
                return Finding(
                    GRADIENTS_DROPPED,
                    f"{len(numbers)} batches get a loss, and only the last of them a backward pass",
                    cause=label_at(user_stack(), "runs once for them all"),
                    trail=labels(label_at(stack, "computes a loss for each batch")),
                    fix="call `backward()` in the loop over the batches, for each of them",
                )
        return None

    @on(Review)
    def unpaired(self, _: Review) -> Finding | None:
        for (inputs, targets, stack), count in self._pairs.items():
            if count >= 2 and inputs.order and targets.order and inputs.order != targets.order:
                shuffled, other = (targets, inputs) if inputs.is_in_order else (inputs, targets)
                return Finding(
                    UNPAIRED_DATA,
                    f"the loss compares predictions for samples {inputs.order[:3]}… with the labels "
                    f"of samples {targets.order[:3]}…",
                    cause=label_at(shuffled.created, "draws its own order"),
                    trail=labels(label_at(other.created, "has another")),
                    symptom=label_at(stack, "pairs their batches"),
                    fix="load both from one dataset, such as `TensorDataset(inputs, labels)`",
                )
        return None

    @on(Review)
    def in_order(self, review: Review) -> Finding | None:
        for feed in (each for each in self._all if each.labelled and review.is_ripe):
            steps, sums = {step for step, _ in feed.firsts}, {tuple(each) for _, each in feed.firsts}
            if len(steps) >= LEAST_RESTARTS and len(sums) == 1 and not feed.has_advanced:
                return Finding(
                    REPEATED_BATCHES,
                    f"all {len(steps)} steps that were looked at train on the loader's first batch",
                    cause=label_at(feed.started, "starts from the beginning each time"),
                    fix="make the iterator once, outside the loop, or write `for batch in loader`",
                )
            for place, stack in feed.labelled.items():
                seen = feed.labels.get(place, {}).values()
                pure = [each for each in seen if each is not None]
                if len(pure) >= max(LEAST_BATCHES, 0.6 * len(seen)) and len(set(pure)) > 1 and not _has_memory():
                    return Finding(
                        CONSTANT_DATA,
                        f"the data is sorted by label: {len(pure)} of the {len(seen)} batches that were looked at "
                        "hold only one",
                        cause=label_at(feed.created, "keeps the order of the dataset"),
                        symptom=label_at(stack, "learns one class at a time, and forgets the last"),
                        fix="pass `shuffle=True`, or give it a sampler that shuffles",
                    )
        return None


def _note_values(feed: Feed, tensors: list[Tensor], position: int) -> None:
    step = core.steps_done()
    for place, tensor in enumerate(tensors):
        if tensor.dim() and tensor.numel() == len(tensor) >= LEAST_ROWS:
            low, high = tensor.float().aminmax()
            seen, only = feed.labels.setdefault(place, {}), low.item() if low == high else None
            seen[step] = only if seen.get(step, only) == only else None
    if position > 1:
        feed.has_advanced = True
    elif not feed.has_advanced and user_caller() and _is_single_fetch(stack := user_stack()):
        feed.firsts.append((step, [by_blocks(Tensor.sum, each).sum().item() for each in tensors]))
        feed.started = stack


def _is_single_fetch(stack: Stack) -> bool:
    """Whether the batch is asked for by a call. A `for` loop that `--batches 1` or a `break` ends is meant."""
    return bool(stack) and dis.opname[stack[0].code.co_code[stack[0].instruction]] != "FOR_ITER"


def _has_memory() -> bool:
    """Whether the model may carry a state from batch to batch, and so need them in order."""
    model = core.of_episode(Progress).model
    return model is not None and any(isinstance(each, nn.RNNBase | nn.RNNCellBase) for each in model.modules())
