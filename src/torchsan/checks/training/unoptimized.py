"""A parameter gets gradients, and no optimizer holds it."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor, nn

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.checks.training.books import Books
from torchsan.checks.training.layers import Birth, Layers, listed
from torchsan.checks.training.marks import direct_caller
from torchsan.checks.training.opening import Review, early
from torchsan.findings import Finding
from torchsan.findings.rules.training import NOT_OPTIMIZED, REPLACED_PARAMETER
from torchsan.probe import core
from torchsan.probe.events.loop import BackwardEnded, Traced
from torchsan.probe.events.program import StateLoaded
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.values import leaves_of, tensors_given


class Stray(NamedTuple):
    name: str
    shape: tuple[int, ...]
    birth: Birth


def strays_among(tensors: list[Tensor]) -> tuple[list[Tensor], bool]:
    """Return the parameters that have a gradient and no optimizer, and whether others have both."""
    held = set(map(id, parameters_of(*all_optimizers())))
    trained = [each for each in tensors if (each.is_leaf or each.retains_grad) and each.grad is not None]
    return [each for each in trained if id(each) not in held], any(id(each) in held for each in trained)


class Unoptimized:
    def __init__(self) -> None:
        self._strays: dict[int, Stray] = {}
        self._passes: Counter[object] = Counter()
        self._tended: set[int] = set()
        """The parameters that have been loaded, or updated by hand."""
        self._copied: set[tuple[int, ...]] = set()
        """The shapes of the tensors that were filled from others, maybe through an alias and before a move."""

    @on(StateLoaded)
    def note_load(self, load: StateLoaded) -> None:
        self._tended.update(map(id, load.module.parameters()))

    @on(Traced)
    @early
    def note_access(self, call: Traced) -> None:
        is_filled = call.name == "copy_" or (call.name == "data" and call.writes and direct_caller())
        if is_filled and not call.operands[0].is_nested:
            self._copied.add(tuple(call.operands[0].shape))
        if self._strays and (direct_caller() if call.name == "data" else call.writes and call.name != "grad"):
            self._tended.update(map(id, tensors_given(call.args[:1])))

    @on(BackwardEnded)
    @early
    def note_strays(self, ended: BackwardEnded) -> None:
        layers = core.of_episode(Layers)
        strays, are_others_held = strays_among(leaves_of(ended.backward.outputs))
        for tensor in strays if are_others_held else ():  # Else it is a stale optimizer, or no training.
            holder, birth = layers.holder_of(tensor), layers.birth_of(tensor)
            if type(tensor) is nn.Parameter and (holder is None or holder.training):
                birth = birth if birth.name or holder is not None else Birth(is_users=True)
                stray = self._strays[id(tensor)] = Stray(layers.name_of(tensor), tuple(tensor.shape), birth)
                self._passes[stray.name, birth.stack] += 1  # A layer that `forward` builds is another in each pass.

    @on(Review)
    def left_out(self, review: Review) -> Finding | None:
        """Report only what stays at its random start. Leaving a pretrained layer out is a way to freeze it."""
        books = [book for book in core.of_episode(Books).all if book.steps and book.created]
        if not (self._strays and books and review.is_ripe):
            return None
        held = {*self._tended, *map(id, parameters_of(*all_optimizers())), *(k for b in books for k in b.weights)}
        strays = [each for key, each in self._strays.items() if key not in held]
        strays = sorted((each for each in strays if self._passes[each.name, each.birth.stack] >= 2), key=_by_size)
        weights = [each for book in books for each in book.weights.values()]
        late = [each for each in strays if each.birth.is_late]
        if late and (idle := sum(not (each.has_gradient or each.is_in_model) for each in weights)):
            return Finding(
                REPLACED_PARAMETER,
                f"{listed([each.name for each in late])} came after the optimizer was built, and cannot learn: "
                f"it holds {idle} that the model no longer has",
                cause=label_at(late[0].birth.stack, "makes new parameters"),
                trail=labels(label_at(books[-1].created, "took the old ones")),
                fix="build the optimizer after the model has its final layers",
            )
        fresh = [each for each in strays if each.birth.is_users and each.shape not in self._copied]
        if not fresh or is_twin([each.shape for each in strays], [each.shape for each in weights if each.has_gradient]):
            return None
        births = core.of_episode(Layers).births
        if not any(each.is_in_model or key in births for book in books for key, each in book.weights.items()):
            return None  # The script optimizes a fixed network's input.
        made = label_at(fresh[0].birth.stack, "makes parameters that are never updated")
        built = label_at(books[-1].created, "is not given them")
        return Finding(
            NOT_OPTIMIZED,
            f"no optimizer holds {listed(list(dict.fromkeys(each.name for each in fresh)))}, "
            "so the gradients that arrive there are never used",
            cause=made if fresh[0].birth.is_late else built,
            trail=labels(built if fresh[0].birth.is_late else made),
            fix="give them to the optimizer, or freeze them with `requires_grad_(False)`",
        )


def _by_size(stray: Stray) -> int:
    return -len(stray.shape)


def is_twin(shapes: list[tuple[int, ...]], trained: list[tuple[int, ...]]) -> bool:
    """Whether these look like a copy of a trained network, as a target or a teacher is."""
    return (len(set(shapes)) > 2 and not Counter(shapes) - Counter(trained)) or sorted(shapes) == sorted(trained)
