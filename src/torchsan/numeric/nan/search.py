"""From a non-finite tensor back to its birth: through the tape, and on through whatever the tape took from outside."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from torchsan.numeric import inputs, weight_edits
from torchsan.numeric.measure import bad_places, extent_of, non_finite
from torchsan.numeric.models import Models
from torchsan.numeric.nan.batches import birth_of_batch
from torchsan.numeric.nan.replay import Replay, no_trace_left
from torchsan.numeric.nan.replay_mode import CannotReplay, earliest
from torchsan.numeric.nan.sources import Birth, Operation, Way
from torchsan.numeric.tape.calls import Tape, Value
from torchsan.numeric.updates import Updates
from torchsan.probe.loop.modules import assignment_of
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import origin_of, storage_of


@dataclass
class Lead:
    """What to trace. The first tape led to the tensors, and the others are earlier ones."""

    tapes: list[Tape]
    tensors: list[Tensor]
    seeds: Any = None
    """The gradients that `backward` started from."""
    spoiled: list[Tensor] | None = None
    """The parameters whose gradients are non-finite. None if there was no backward."""
    values: list[Value] = field(default_factory=list)
    """The tensors' names on the first tape."""

    def __post_init__(self) -> None:
        self.values = self.values or [self.tapes[0].name(tensor) for tensor in self.tensors]


class Search:
    def __init__(self, models: Models, updates: Updates) -> None:
        self.obstacle: str | None = None
        self._models, self._updates = models, updates

    def trace(self, lead: Lead) -> Birth | None:
        self.obstacle = None
        with no_trace_left():
            birth = self._on_tape(lead)
            if birth is not None and birth.mask is not None:
                birth.mask = self._beyond_tape(birth.mask, lead.tapes)
                if birth.mask is not None and _is_accident(birth.mask, birth.operation):
                    return birth.mask
            return birth and self._beyond_tape(birth, lead.tapes)

    def trace_in_batch(self, tape: Tape, tensor: Tensor) -> Birth | None:
        """No further than the fetch, because most such batches do no harm."""
        with no_trace_left():
            birth = self._on_tape(Lead([tape], [tensor]))
        if birth is None or birth.way is not Way.OUTSIDE or birth.tensor is None:
            return birth
        return replace(self._as_data(birth, birth.tensor), memory=id(storage_of(birth.tensor)))

    def of_weight(self, weight: Tensor) -> Birth | None:
        return self._of_weight(_outside(weight), weight)

    def _on_tape(self, lead: Lead) -> Birth | None:
        for poisons_empty in False, True:
            replay = Replay(self._models, poisons_empty=poisons_empty)
            try:
                birth = self._replay(replay, lead)
            except CannotReplay as error:
                birth, replay.obstacle = None, str(error)
            self.obstacle = self.obstacle or replay.obstacle
            if birth is not None or not replay.inspector.has_seen_empty:
                return birth
        return None

    def _replay(self, replay: Replay, lead: Lead) -> Birth | None:
        tape, *earlier = lead.tapes
        if lead.spoiled is not None and earlier and _continues_graph(tape, earlier[0]):
            replay.run(earlier[0])
        replay.run(tape, lead.values)
        bad = set(map(id, non_finite(lead.tensors))) if lead.seeds is None else set()
        births = []
        for tensor, value in zip(lead.tensors, lead.values, strict=True):
            if id(tensor) in bad:
                births.append(replay.birth_of(value) or (None if value.is_result else _outside(tensor)))
        birth = earliest(filter(None, births))
        if birth is None and lead.spoiled is not None:
            return replay.birth_in_backward(lead.values, lead.seeds, lead.spoiled)
        return birth

    def _beyond_tape(self, birth: Birth, tapes: Sequence[Tape]) -> Birth | None:
        if birth.way is not Way.OUTSIDE or (tensor := birth.tensor) is None:
            return birth
        if weight_edits.is_weight(tensor) and (found := self._of_weight(birth, tensor)):
            return found
        if found := birth_of_batch(tensor):
            row = found.batch and replace(found.batch, handed_out=origin_of(tensor).site)
            deeper = self._in_earlier_tapes(found.memory, tapes[1:] or tapes)
            return _in_place_of(birth, replace(deeper or found, batch=row))
        storage = storage_of(tensor)
        if found := self._in_earlier_tapes(id(storage), tapes):
            return _in_place_of(birth, found)
        if facts_of(storage).is_received:
            self.obstacle = "it came from another rank"
            return None
        if tensor.grad_fn is not None or _stood_for_graph(tensor, tapes):
            self.obstacle = self.obstacle or "it comes out of code that is not on the tape, such as an extension"
            return birth
        return self._as_data(birth, tensor)

    def _in_earlier_tapes(self, memory: int | None, tapes: Sequence[Tape]) -> Birth | None:
        for position, tape in enumerate(tapes):
            if (tensor := _made_or_written(tape, memory)) is not None:
                birth = self._on_tape(Lead([tape], [tensor]))
                if birth is not None and (birth.tensor is None or id(storage_of(birth.tensor)) != memory):
                    return self._beyond_tape(birth, tapes[position + 1 :])
        return None

    def _of_weight(self, birth: Birth, weight: Tensor) -> Birth | None:
        edit, update = weight_edits.edit_of(weight), self._updates.latest_of(weight)
        if edit is not None and (update is None or (edit.last_step > update.step and not update.looks_guilty(weight))):
            return replace(birth, way=Way.WEIGHT, operation=Operation(edit.function, edit.function, edit.site))
        if update is not None and self._updates.was_finite(weight):
            operation = Operation("step", type(update.optimizer).__name__, update.site)
            return replace(birth, way=Way.UPDATE, operation=operation, optimizer=update.optimizer)
        holders = self._models.holders_of(weight)
        assigned = (assignment_of(module, name) for _, module, name in holders)
        site = weight_edits.load_of(weight) or next(filter(None, assigned), None)
        return site and replace(birth, way=Way.WEIGHT, operation=Operation("", "", site))

    def _as_data(self, birth: Birth, tensor: Tensor) -> Birth:
        entry = inputs.entry_of(tensor)
        site = (entry and entry.site) or origin_of(tensor).site or birth.operation.site
        error = inputs.numpy_error_behind(tensor, birth.made)
        return replace(birth, way=Way.DATA, operation=Operation("", "", site), numpy_error=error)


def _outside(tensor: Tensor) -> Birth:
    return Birth(Way.OUTSIDE, Operation("", "", None), extent_of(tensor), place=bad_places(tensor)[0], tensor=tensor)


def _is_accident(infinity: Birth, reader: Operation) -> bool:
    """A -inf from outside the tape passes for a mask until its own birth is known."""
    if infinity.way is Way.DATA and infinity.numpy_error is None:
        return "softmax" not in reader.name and "attention" not in reader.name
    return infinity.way is not Way.WRITTEN


def _in_place_of(outside: Birth, found: Birth) -> Birth:
    """With what became of the value on the later tape."""
    return replace(found, masked_by=outside.masked_by, leaked_by=outside.leaked_by, derivative=outside.derivative)


def _continues_graph(tape: Tape, earlier: Tape) -> bool:
    """As when a GAN's second backward goes through what was computed before the first."""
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
