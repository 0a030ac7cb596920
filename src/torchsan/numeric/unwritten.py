"""Follow memory that was never written, and what is computed from it, until the script relies on it.

As in MemorySanitizer, copying and computing only pass the mark on. Where indices would decide, it is dropped.
"""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.internals import contents_of, no_torch_function
from torchsan.compat.modes import dispatch_mode_count
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, Stack, user_stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.gpu import BeforeWrite, CollectiveIssued, Effect, EmptyCreated, OperatorRan
from torchsan.probe.events.loop import Backward, BeforeUpdate, OptimizerCreated, ScalerStepped, ZeroGrad
from torchsan.probe.tensors.origins import storage_of
from torchsan.probe.tensors.regions import ByteSet, Region, Share, Span, runs_of
from torchsan.probe.tensors.watchlist import Watchlist
from torchsan.virtual.ops.accesses import dense
from torchsan.virtual.ops.computing import Computing

CANARY = b"\1\0\1\0\1\0\1\0"
"""Put at the start of new memory, to notice a writer that bypasses torch, such as an extension."""


@dataclass(eq=False)
class Source:
    """One allocation that was left without values."""

    stack: Stack
    shape: list[int]
    first_use: Stack = ()
    is_partial: bool = False
    names: list[str] = field(default_factory=list)
    """What held it at its first use, then the model's other tensors that were still unwritten."""


@dataclass
class Mark:
    """The bytes of one storage that are unwritten, or were made from such bytes."""

    source: Source
    spans: ByteSet
    is_computed: bool = False
    head: bytes | None = None
    """The storage's first bytes, as they were last seen."""


@dataclass
class UnwrittenUsed:
    source: Source
    stack: Stack
    how: str


class Unwritten:
    def __init__(self) -> None:
        self._watchlist = core.of_probe(Watchlist)
        self._reported: set[tuple[Site, ...]] = set()
        self._in_gradients: UnwrittenUsed | None = None

    @bus.on(EmptyCreated)
    def on_empty(self, event: EmptyCreated) -> None:
        with no_torch_function():
            for tensor in _local(event.tensor):
                storage, source = storage_of(tensor), Source(user_stack(), list(tensor.shape))
                is_as_allocated = not (dispatch_mode_count() or torch.are_deterministic_algorithms_enabled())
                if is_as_allocated and type(event.tensor) is Tensor and (head := _head(storage)):
                    ctypes.memmove(storage.data_ptr(), CANARY, len(head))
                mark = Mark(source, ByteSet(Region.of(tensor).bounds), head=_head(storage))
                self._watchlist.add(storage, Unwritten, mark)

    @bus.on(BeforeWrite)
    def before_write(self, event: BeforeWrite) -> None:
        with no_torch_function():
            for tensor in dense([event.target]):
                self._mark_on(tensor)

    @bus.on(OperatorRan)
    def on_operator(self, event: OperatorRan) -> None:
        written = set(map(id, map(storage_of, event.writes)))
        marks = {id(t): mark for t in event.reads if (mark := self._mark_on(t, id(storage_of(t)) in written))}
        if event.has_failed or event.effect in (Effect.SHOWS, Effect.EXPORTS):
            for tensor in (each for each in event.reads if id(each) in marks):
                self._at_sink(event, tensor, marks[id(tensor)])
            return
        for name in ("self", "other") if event.effect is Effect.PATCHES else ():
            mark = marks.get(key := id(event.arguments.get(name)))
            if mark and (not mark.is_computed or mark.source.is_partial):  # It may be being filled, or masked.
                del marks[key]
        spoiled = []
        for operand, part, target in _flows(event) if marks else ():
            if (mark := marks.get(id(operand))) and (spans := _spoiled(event.effect, mark, part, target)):
                spoiled.append((mark, target, spans))
                if event.effect is not Effect.COPIES:
                    self._note_use(mark, part)
        self._write(event.writes, spoiled, is_computed=event.effect is not Effect.COPIES)

    @bus.on(CollectiveIssued)
    def on_collective(self, event: CollectiveIssued) -> None:
        """Take what other ranks send for written. They follow their own share of it."""
        shares = [(mark, part, target) for part, target in event.own_share if (mark := self._mark_on(part))]
        spoiled = [(mark, target, _spoiled(Effect.COPIES, mark, part, target)) for mark, part, target in shares]
        self._write([] if event.writes is event.reads else event.writes, spoiled, is_computed=False)
        for tensor in event.writes:  # It is still being filled.
            if mark := self._watchlist.note_on(storage_of(tensor), Unwritten):
                mark.head = None

    @bus.on(Backward)
    def on_backward(self, event: Backward) -> None:
        with no_torch_function():
            for loss in (part for each in event.outputs if self._watchlist for part in _local(each)):
                if (mark := self._mark_on(loss)) and mark.spans.share_of(Region.of(loss)) is Share.ALL:
                    self._in_gradients = UnwrittenUsed(mark.source, user_stack(), "trains on it")

    @bus.on(ZeroGrad, OptimizerCreated, BeforeUpdate, ScalerStepped)
    def on_gradients_used(self, event: object) -> None:
        """Report only gradients that are applied. A pass that measures memory or time may well run on garbage."""
        used, self._in_gradients = self._in_gradients, None
        if used and isinstance(event, BeforeUpdate | ScalerStepped):
            self._report(used)

    def _at_sink(self, event: OperatorRan, tensor: Tensor, mark: Mark) -> None:
        share, how = mark.spans.share_of(Region.of(tensor)), None
        if event.has_failed:
            how = "fails on it" if share and event.effect is Effect.PICKS and not tensor.is_floating_point() else None
        elif event.effect is Effect.SHOWS:
            how = "reads it" if share else None
        elif mark.is_computed and share is Share.ALL:
            how = "hands it out"
        elif event.name == "numpy":  # It may now be filled from there.
            self._watchlist.drop(storage_of(tensor), Unwritten)
        if how:
            self._note_use(mark, tensor)
            self._report(UnwrittenUsed(mark.source, user_stack(), how))

    def _report(self, used: UnwrittenUsed) -> None:
        self._reported.add(used.source.stack[:1])
        bus.publish(used)

    def _mark_on(self, tensor: Tensor, has_changed: bool = False) -> Mark | None:
        """Return the storage's mark, and drop it if it is reported, or if others may have written the memory."""
        mark: Mark | None = self._watchlist.note_on(storage := storage_of(tensor), Unwritten)
        if mark is None:
            return None
        is_overwritten = not has_changed and mark.head not in (None, _head(storage))
        if is_overwritten or storage.is_shared() or mark.source.stack[:1] in self._reported:
            self._watchlist.drop(storage, Unwritten)
            return None
        return mark

    def _write(self, writes: list[Tensor], spoiled: list[tuple[Mark, Tensor, list[Span]]], is_computed: bool) -> None:
        """Clear the marks of what is written, and then mark what was made from unwritten memory."""
        for tensor in writes:
            if mark := self._watchlist.note_on(storage := storage_of(tensor), Unwritten):
                region = Region.of(tensor)
                for span in region.spans() or [region.bounds]:
                    mark.spans.put(span, is_member=False)
                mark.head = mark.head and _head(storage)
                if not mark.spans.edges:
                    self._watchlist.drop(storage, Unwritten)
        for origin, target, spans in (each for each in spoiled if each[2]):
            if (mark := self._watchlist.note_on(storage := storage_of(target), Unwritten)) is None:
                self._watchlist.add(storage, Unwritten, mark := Mark(origin.source, ByteSet(), head=_head(storage)))
            mark.source = origin.source
            mark.is_computed |= is_computed or origin.is_computed
            for span in spans:
                mark.spans.put(span, is_member=True)

    def _note_use(self, mark: Mark, tensor: Tensor) -> None:
        if not (source := mark.source).first_use:
            source.first_use, source.names = user_stack(), self._names(source)
            source.is_partial = mark.spans.share_of(Region.of(tensor)) is Share.SOME

    def _names(self, source: Source) -> list[str]:
        """Name what holds the source's memory in the running model or line, then what else its line left unwritten."""
        scene, found = Scene.here(), dict[str, Source]()
        owned = [each for root in scene.modules[-1:] for each in (*root.named_parameters(), *root.named_buffers())]
        near = {id(each) for module in scene.modules[:1] for each in (*module.parameters(), *module.buffers())}
        for name, value in *sorted(owned, key=lambda each: id(each[1]) not in near), *scene.named_values():
            for tensor in _local(value):
                mark = self._watchlist.note_on(storage_of(tensor), Unwritten)
                if mark and not mark.is_computed and mark.spans.share_of(Region.of(tensor)):
                    found[name] = mark.source
        own = [name for name, its in found.items() if its is source][:1]
        others = [name for name, _ in owned if name in found and found[name].stack[:1] == source.stack[:1]]
        return own and own + [name for name in others if name != own[0]]


def _local(value: object) -> list[Tensor]:
    """Return the plain memory of a tensor, or this rank's share of a DTensor."""
    return dense(contents_of(value)[:1] or [value]) if isinstance(value, Tensor) else []


def _head(storage: Any) -> bytes | None:
    has_values = core.of_probe(Computing).has_values
    return ctypes.string_at(storage.data_ptr(), min(len(CANARY), storage.nbytes())) if has_values else None


def _flows(event: OperatorRan) -> list[tuple[Tensor, Tensor, Tensor]]:
    """List each operand, with a part of it and the memory that is made from that part."""
    given, reads, writes, dim = event.arguments, event.reads, event.writes, event.arguments.get("dim", 0)
    if event.name in ("cat", "stack") and writes:
        parts = writes[0].unbind(dim) if event.name == "stack" else writes[0].split([t.size(dim) for t in reads], dim)
        return list(zip(reads, reads, parts, strict=True))
    if event.name == "split_with_sizes_copy":
        pieces = dense(reads[0].split(given["split_sizes"], dim))
        return list(zip(reads * len(writes), pieces, writes, strict=True))
    if type(given.get("self")) is list:  # An operator on lists treats each position apart.
        columns = [column for value in given.values() if len(column := dense([value])) == len(writes)]
        return [row for column in columns for row in zip(column, column, writes, strict=True)]
    return [(tensor, tensor, target) for tensor in reads for target in writes]


def _spoiled(effect: Effect, mark: Mark, part: Tensor, target: Tensor) -> list[Span]:
    """List the target's bytes that are certainly made from marked ones."""
    old, new = Region.of(part), Region.of(target)
    share = mark.spans.share_of(old)
    if share is Share.ALL or (share is Share.SOME and effect is Effect.COMPUTES):
        return new.spans()
    if share is Share.NONE or effect not in (Effect.COPIES, Effect.POINTWISE) or part.dim() > target.dim():
        return []
    length, starts = runs_of(new, old.broadcast_to(new.shape))
    return [
        (to + (low - at) * new.itemsize // old.itemsize, to + (high - at) * new.itemsize // old.itemsize)
        for to, at in zip(*starts, strict=True)
        for low, high in mark.spans.within((at, at + length * old.itemsize))
    ]
