"""Trace a non-finite tensor back to its source: through the tape, and on through what the tape took from outside."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from torchsan.numeric import inputs, weight_edits
from torchsan.numeric.measure import bad_places, extent_of, non_finite
from torchsan.numeric.models import Models
from torchsan.numeric.nan.batches import source_of_batch
from torchsan.numeric.nan.replay import Replay, Resort, no_trace_left
from torchsan.numeric.nan.replay_mode import CannotReplay, earliest
from torchsan.numeric.nan.sources import NanSource, Operation, SourceKind
from torchsan.numeric.nan.steps import Steps
from torchsan.numeric.tape.calls import Tape, Value
from torchsan.numeric.tape.shards import Gathered
from torchsan.numeric.updates import Updates
from torchsan.probe import core
from torchsan.probe.loop.modules import assignment_of
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import origin_of, storage_of, storages_of

NOT_REPEATED = (
    "the inside of `{}` was not taped in this step, and stays finite when it runs again: "
    "it may depend on something that has changed since, or an extension or another rank may have brought the value in"
)


@dataclass
class TraceTarget:
    """The tensors to trace, with their tapes. The first tape computed them, and the others are earlier ones."""

    tapes: list[Tape]
    tensors: list[Tensor]
    seeds: Any = None
    """The gradients that `backward` started from."""
    spoiled: list[Tensor] | None = None
    """The parameters whose gradients are non-finite. None if there was no backward."""
    values: list[Value] = field(default_factory=list)
    """The tensors' names on the first tape."""
    may_run_hooks: bool = True

    def __post_init__(self) -> None:
        self.values = self.values or [self.tapes[0].name(tensor) for tensor in self.tensors]


class Search:
    def __init__(self, models: Models, updates: Updates) -> None:
        self.obstacle: str | None = None
        self.steps = Steps(models)
        self._models, self._updates = models, updates

    def trace(self, target: TraceTarget) -> NanSource | None:
        self.obstacle = None
        with no_trace_left():
            source = self._on_tape(target)
            if source is not None and source.mask is not None:
                source.mask = self._beyond_tape(source.mask, target.tapes)
                if source.mask is not None and _is_accident(source.mask, source.operation):
                    return source.mask
            if source is not None and (weight := self._spoiled_by(source, target.tapes)) is not None:
                source = _outside(weight)
            return source and self._beyond_tape(source, target.tapes)

    def trace_in_batch(self, tape: Tape, tensor: Tensor) -> NanSource | None:
        """Trace a batch's tensor, but no further back than its fetch: most such batches do no harm."""
        with no_trace_left():
            source = self._on_tape(TraceTarget([tape], [tensor]))
        if source is None or source.kind is not SourceKind.OUTSIDE or source.tensor is None:
            return source
        return replace(self._as_data(source, source.tensor), memory=id(storage_of(source.tensor)))

    def of_weight(self, weight: Tensor) -> NanSource | None:
        return self._of_weight(_outside(weight), weight, ())

    def _spoiled_by(self, source: NanSource, tapes: Sequence[Tape]) -> Tensor | None:
        """Return the weight that the source's operation has spoiled, if that is part of a hand-written update."""
        edited = non_finite(weight_edits.edited()) if source.kind is SourceKind.FORWARD else []
        inner = self._in_edits(edited[0], tapes) if edited else None
        return edited[0] if inner and inner.operation.site == source.operation.site else None

    def _in_edits(self, weight: Tensor, tapes: Sequence[Tape]) -> NanSource | None:
        is_plain = storage_of(weight) is not None
        sources = (Replay(self._models).source_in_edits(tape, weight) for tape in tapes if is_plain)
        return next((source for source in sources if source and source.kind is SourceKind.FORWARD), None)

    def _on_tape(self, target: TraceTarget) -> NanSource | None:
        source, replay = self._attempt(target)
        lasting = [Resort.MOVE_BACK] if Resort.MOVE_BACK in replay.resorts() else []
        if lasting:
            source, replay = self._attempt(target, *lasting)
        self.obstacle = self.obstacle or replay.obstacle
        if source is None and replay.run_again:
            self.obstacle = self.obstacle or NOT_REPEATED.format(replay.run_again[0])
        for resort in replay.resorts():
            if source is None and resort not in lasting and (target.may_run_hooks or resort is not Resort.RUN_HOOKS):
                source = self._attempt(target, *lasting, resort)[0]
        return source

    def _attempt(self, target: TraceTarget, *resorts: Resort) -> tuple[NanSource | None, Replay]:
        replay = Replay(self._models, *resorts)
        try:
            return self._replay(replay, target), replay
        except CannotReplay as error:
            replay.obstacle = replay.obstacle or str(error)
            return None, replay

    def _replay(self, replay: Replay, target: TraceTarget) -> NanSource | None:
        tape, *earlier = target.tapes
        if target.spoiled is not None and earlier and _continues_graph(tape, earlier[0]):
            replay.run(earlier[0])
        replay.run(tape, target.values)
        bad = set(map(id, non_finite(target.tensors))) if target.seeds is None else set()
        sources = []
        for tensor, value in zip(target.tensors, target.values, strict=True):
            if id(tensor) in bad:
                sources.append(replay.source_of(value) or (None if value.is_result else _outside(tensor)))
        source = earliest(filter(None, sources))
        if source is None and target.spoiled is not None:
            return replay.source_in_backward(target.values, target.seeds, target.spoiled)
        return source

    def _beyond_tape(self, source: NanSource, tapes: Sequence[Tape]) -> NanSource | None:
        if source.kind is not SourceKind.OUTSIDE or (tensor := source.tensor) is None:
            return source
        if any(map(core.of_episode(Gathered).of, storages_of(tensor))):
            self.obstacle = "it came from another rank's shard of the weights"
            shards = non_finite(parameters_of(*all_optimizers()))
            return next(filter(None, (self.of_weight(shard) for shard in shards)), None)
        if weight_edits.is_weight(tensor) and (found := self._of_weight(source, tensor, tapes)):
            return found
        if found := source_of_batch(tensor):
            row = found.batch and replace(found.batch, handed_out=origin_of(tensor).site)
            deeper = self._in_earlier_tapes(found.memory, tapes[1:] or tapes)
            return _in_place_of(source, replace(deeper or found, batch=row))
        storage = storage_of(tensor)
        if found := self._in_earlier_tapes(id(storage), tapes):
            return _in_place_of(source, found)
        if facts_of(storage).is_received:
            self.obstacle = "it came from another rank"
            return None
        if tensor.grad_fn is not None or _stood_for_graph(tensor, tapes):
            self.obstacle = self.obstacle or "it comes out of code that is not on the tape, such as an extension"
            return source
        return self._as_data(source, tensor)

    def _in_earlier_tapes(self, memory: int | None, tapes: Sequence[Tape]) -> NanSource | None:
        for position, tape in enumerate(tapes):
            if (tensor := _made_or_written(tape, memory)) is not None:
                source = self._on_tape(TraceTarget([tape], [tensor]))
                if source is not None and (source.tensor is None or id(storage_of(source.tensor)) != memory):
                    return self._beyond_tape(source, tapes[position + 1 :])
        return None

    def _of_weight(self, source: NanSource, weight: Tensor, tapes: Sequence[Tape]) -> NanSource | None:
        edit, update = weight_edits.edit_of(weight), self._updates.latest_of(weight)
        if edit is not None and (
            update is None or (edit.last_step > update.step and not update.could_have_spoiled(weight))
        ):
            operation, inner = Operation(edit.function, edit.function, edit.site), self._in_edits(weight, tapes)
            return replace(source, kind=SourceKind.WEIGHT, operation=operation, in_step=inner)
        if update is not None and self._updates.was_finite(weight):
            operation = Operation("step", type(update.optimizer).__name__, update.site)
            source = replace(source, kind=SourceKind.UPDATE, operation=operation, optimizer=update.optimizer)
            return replace(source, in_step=self.steps.source_in(update.optimizer, weight))
        holders = self._models.holders_of(weight)
        assigned = (assignment_of(module, name) for _, module, name in holders)
        site = weight_edits.load_of(weight) or next(filter(None, assigned), None)
        return site and replace(source, kind=SourceKind.WEIGHT, operation=Operation("", "", site))

    def _as_data(self, source: NanSource, tensor: Tensor) -> NanSource:
        entry = inputs.entry_of(tensor)
        site = (entry and entry.site) or origin_of(tensor).site or source.operation.site
        error = inputs.numpy_error_behind(tensor, source.made)
        return replace(source, kind=SourceKind.DATA, operation=Operation("", "", site), numpy_error=error)


def _outside(tensor: Tensor) -> NanSource:
    return NanSource(
        SourceKind.OUTSIDE, Operation("", "", None), extent_of(tensor), place=bad_places(tensor)[0], tensor=tensor
    )


def _is_accident(infinity: NanSource, reader: Operation) -> bool:
    """Whether an infinity that passed for a mask has turned out, by its own source, to be an accident."""
    if infinity.kind is SourceKind.DATA and infinity.numpy_error is None:
        return "softmax" not in reader.name and "attention" not in reader.name
    return infinity.kind is not SourceKind.WRITTEN


def _in_place_of(outside: NanSource, found: NanSource) -> NanSource:
    """Return the deeper source, with what became of its value on the later tape."""
    return replace(found, masked_by=outside.masked_by, leaked_by=outside.leaked_by, derivative=outside.derivative)


def _continues_graph(tape: Tape, earlier: Tape) -> bool:
    """Whether the tape builds on the earlier one's graph, as a GAN's second backward pass does."""
    taken = (value() for value in tape.values.values() if not value.is_result)
    return any(tensor is not None and tensor.grad_fn is not None and id(tensor) in earlier.values for tensor in taken)


def _stood_for_graph(tensor: Tensor, tapes: Sequence[Tape]) -> bool:
    return any(each is tensor and id(each) not in tape.values for tape in tapes for each in tape.kept.values())


def _made_or_written(tape: Tape, memory: int | None) -> Tensor | None:
    for value in list(tape.values.values()):
        if (tensor := value()) is None or id(storage := storage_of(tensor)) != memory:
            continue
        if (value.is_result or tape.has_written(storage)) and non_finite([tensor]):
            return tensor
    return None
