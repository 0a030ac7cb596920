"""Batches differ from each other, and so do the samples in them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training.marks import Marks, computes, operation_of
from torchsan.checks.training.opening import (
    RIPE,
    Review,
    early,
    early_or_sampled,
    is_looking,
    is_readable,
    measuring,
    read_later,
)
from torchsan.findings import Finding
from torchsan.findings.rules.training import CONSTANT_DATA, REPEATED_BATCHES
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import Batch, LossCalled, ModelCall, Traced
from torchsan.probe.loop.loaders import creation_of
from torchsan.probe.loop.progress import thread
from torchsan.probe.values import blocks_of, by_blocks, tensors_given, tensors_in

LOSSY = ("long", "int", "byte", "to", "type", "argmax", "floordiv", "floor_divide", "round", "floor")
CLASSIFYING = ("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
LEAST_ROWS, LEAST_BATCHES = 4, 4


class Workers:
    def __init__(self) -> None:
        self._first: list[list[complex]] = []
        """The sums of a pass's first batch. Labels alone may repeat by chance, and are left out."""
        self._repeats = 0

    @on(Batch)
    def repeated(self, batch: Batch) -> Finding | None:
        loader = batch.loader
        if loader is None or loader.num_workers < 2 or batch.position > loader.num_workers + 1:
            return None
        with measuring():
            tensors = [each for each in tensors_in(batch.batch) if is_readable(each) and each.is_cpu]
            digest = [_sums_of(each) for each in tensors if each.dim() > 1 or each.is_floating_point()]
        if batch.position == 1:
            self._first, self._repeats = digest, 0
        elif batch.position <= loader.num_workers:
            self._repeats += bool(digest) and digest == self._first
        elif self._repeats == loader.num_workers - 1 and digest != self._first:
            is_stream = isinstance(loader.dataset, IterableDataset)
            return Finding(
                REPEATED_BATCHES,
                f"each worker yields the same batches, so each batch is seen {loader.num_workers} times in a row",
                cause=label_at(
                    creation_of(loader), f"gives each worker its own copy of `{type(loader.dataset).__name__}`"
                ),
                symptom=label_at(user_stack(), "gets the repeats"),
                fix="in `__iter__`, yield only the share of `get_worker_info().id`"
                if is_stream
                else "seed the dataset's generator for each worker, from `torch.initial_seed()`",
            )
        return None


def _holds_only(tensor: Tensor, value: float) -> bool:
    return all((tensor[block] == value).all() for block in blocks_of(tensor.shape))


def _sums_of(tensor: Tensor) -> list[complex]:
    """Return a sum for each sample, or several for a large one."""
    return by_blocks(lambda rows: rows.sum(1), tensor.reshape(len(tensor) if tensor.dim() else 1, -1)).tolist()


@dataclass
class Sameness:
    """What has been seen of the inputs, or of the labels."""

    batches: int = 0
    has_varied: bool = False
    values: set[float] = field(default_factory=set)
    sources: set[Stack] = field(default_factory=set)
    used: Stack = ()

    def note(self, is_constant: float, *values: float) -> None:
        self.values.update(values)
        self.batches, self.has_varied = self.batches + 1, self.has_varied or not is_constant or len(self.values) > 1


class Variety:
    def __init__(self) -> None:
        self._sources = Marks[Stack]()
        """The DataLoader that a tensor came from, and the calls that may have rounded its values together."""
        self._loaders: set[Stack] = set()
        self._flattening: set[Stack] = set()
        self._inputs, self._labels = Sameness(), Sameness()
        self._constant_parts: dict[int, int] = {}
        """For each loader, how many tensors of a batch hold nothing but that one label."""

    @on(Batch)
    @early
    def note_batch(self, batch: Batch) -> None:
        if batch.loader is not None and (stack := creation_of(batch.loader)):
            self._loaders.add(stack)
            for tensor in tensors_in(batch.batch):
                self._sources.put(tensor, self._sources.of([tensor]) | {stack})

    @on(Traced)
    @early
    def follow(self, call: Traced) -> None:
        result, marks = call.result, self._sources.of(call.operands)
        if call.module is not None or not computes(call) or getattr(result, "requires_grad", False):
            return
        is_lossy = operation_of(call) in LOSSY and not thread.is_in_model and is_readable(result)
        is_lossy = is_lossy and result.numel() >= LEAST_ROWS and is_readable(given := call.operands[0])
        if is_lossy and (given.dtype != result.dtype or "div" in call.name) and not isinstance(given, nn.Parameter):
            marks |= {stack := user_stack()}
            with measuring():
                is_flattened = _are_alike(result, result.dim()) & ~_are_alike(given, given.dim())
                read_later(lambda is_so: self._flattening.update([stack] * int(is_so)), is_flattened)
        self._sources.put(result, marks)

    @on(Batch)
    @bus.only_while(lambda self: is_looking() or not self._labels.has_varied)
    def look_for_rare_labels(self, batch: Batch) -> None:
        """While all labels seem the same, look at every batch, since the sampled ones may miss a rare class."""
        labels = self._labels
        if labels.values and labels.sources and not labels.has_varied and core.steps_done() < RIPE:
            with measuring():
                tensors = [each for each in tensors_in(batch.batch) if is_readable(each) and each.is_cpu]
                count, key = sum(_holds_only(each, min(labels.values)) for each in tensors), id(batch.loader)
            labels.has_varied = count < self._constant_parts.setdefault(key, count)

    @on(ModelCall, LossCalled)
    @early_or_sampled
    def note_use(self, event: ModelCall | LossCalled) -> None:
        if isinstance(event, ModelCall):
            tensors = tensors_given((*event.args, *event.kwargs.values()))
            seen, tensors = self._inputs, [each for each in tensors if is_readable(each) and each.dim() > 1]
        else:
            seen, tensors = self._labels, tensors_given([*event.args[1:2], event.kwargs.get("target")])
            tensors = [each.flatten() for each in tensors if event.name in CLASSIFYING and is_readable(each)]
        if seen.has_varied or not tensors or min(map(len, tensors)) < LEAST_ROWS or not torch.is_grad_enabled():
            return
        seen.used = seen.used or user_stack()
        seen.sources |= self._sources.of(tensors_given([*event.args[seen is self._labels :], *event.kwargs.values()]))
        with measuring():
            for tensor in tensors:
                read_later(seen.note, _are_alike(tensor), *tensor[: int(seen is self._labels)].flatten()[:1])

    @on(Review)
    def all_the_same(self, review: Review) -> Finding | None:
        for seen in (self._inputs, self._labels) if review.is_ripe else ():
            flattening = min(seen.sources & self._flattening, key=len, default=())
            # A run that is cut short may have seen only the first class of sorted data.
            loader = min(seen.sources & self._loaders, key=len, default=())
            is_certain = flattening or (loader and not (review.is_cut_short and seen is self._labels))
            if is_certain and seen.batches >= LEAST_BATCHES and not seen.has_varied:
                what = f"every label is {min(seen.values):g}" if seen.values else "all samples of a batch are the same"
                return Finding(
                    CONSTANT_DATA,
                    f"{what}, in each of the {seen.batches} batches that were looked at",
                    cause=label_at(flattening, "rounds different values to one") or label_at(loader, "yields them"),
                    symptom=label_at(seen.used, "has nothing to tell apart"),
                    fix="look at a batch: its values are lost where they are indexed, scaled or converted",
                )
        return None


def _are_alike(tensor: Tensor, dims: int = 1) -> Tensor:
    """Whether nothing varies along this many leading dimensions."""
    first = tensor[(0,) * dims].expand_as(tensor)
    return by_blocks(lambda part, alike: (part == alike).all(), tensor, first).all()
