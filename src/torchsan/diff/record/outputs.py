"""Mark what a program puts out: what its models return, and the computed values that it takes out of torch."""

import hashlib
import math
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.interception import Unobserved, hide_from_compiler, is_plain_tensor
from torchsan.compat.internals import TensorBase
from torchsan.diff.record.fingerprints import MANY_SHADOWS, mark, readable, rough_digest
from torchsan.diff.record.guard import Guard
from torchsan.diff.record.op_location import OpLocator, user_site
from torchsan.diff.record.writer import RecordingWriter
from torchsan.diff.reference.op_call import OpCall, tensors_of, widened
from torchsan.probe.loop import progress
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in
from torchsan.recordings import Mark, MarkKind, Phase
from torchsan.recordings.records import COPIES, MOST_OUTPUTS_OF_A_LINE

READERS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__repr__", "__reduce_ex__")
MOST_TENSORS = 8
"""How many of the tensors that a model returns are marked."""
MOST_NUMBERS = 256
SOURCE = 1
LIMITS = {
    getattr(torch.finfo(dtype), limit)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for limit in ("eps", "tiny", "min", "max")
}


class Outputs:
    """Marks the computed values: those that stem from a model, a product or a random draw, unlike a timing.

    A value's recipe is a digest of the ops and numbers that led to it from there. Two values with one recipe can
    differ only by what they stem from, or by rounding.
    """

    def __init__(self, journal: RecordingWriter, where: OpLocator, guard: Guard) -> None:
        self._journal, self._where, self._guard = journal, where, guard
        self._recipes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._counts, self._counted = Counter[int](), journal.marks
        self._latest: dict[int, int] = {}
        """For each place, the position of its latest mark among the step's."""
        self._last_returned: list[int] = []
        self._numbers = deque[float](maxlen=MOST_NUMBERS)
        """Computed numbers that the script has taken out, and may bring back in."""

    def install(self, patches: Patches) -> None:
        for name in READERS:
            patches.wrap(Tensor, name, self._read)

    def follow(self, case: OpCall, returned: Any) -> None:
        """Pass the recipes of a call's operands on to its results."""
        op, results = case.op, [result for result in case.results(returned) if result is not None]
        recipes = [self.recipe_of(tensor) for tensor in case.tensors()]
        is_drawn = op.draws and any(result.is_floating_point() for result in results)
        if not (is_drawn or op.is_matmul or op.is_convolution or any(recipes)):
            return
        # Settings change which ops a model and its backward call.
        if progress.thread.is_in_model or self._where.stage in (Phase.BACKWARD, Phase.OPTIMIZER):
            recipe = SOURCE
        elif op.packet in COPIES:
            recipe = recipes[0]
        else:
            recipe = _digest(op.stem, recipes, [*filter(None, map(self._constant, case.values.values()))])
        for result in filter(is_plain_tensor, results):
            self._recipes[TensorBase.untyped_storage(result)] = recipe

    def note_returned(self, returned: Any) -> None:
        """Mark what a model has just returned."""
        with self._guard, Unobserved():
            marks = []
            for tensor in readable(tensors_in(returned)[:MOST_TENSORS]):
                self._recipes[TensorBase.untyped_storage(tensor)] = SOURCE
                self._check("outputs", tensor)
                if self._where.step == 0 or not tensor.requires_grad:  # In training, the update is the evidence.
                    marks.append(self._mark(MarkKind.OUTPUT, tensor, SOURCE))
            summary, digests = self._journal.summary, [found.digest for found in marks]
            summary.model_calls += 1
            summary.repeated_calls += digests == self._last_returned != []
            self._last_returned = digests

    def _read(self, original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (thread := self._where.thread).is_busy:
            return original(tensor, *args, **kwargs)
        thread.is_busy, stage = True, self._where.stage
        try:
            self.note_read(tensor)
            return original(tensor, *args, **kwargs)
        finally:
            thread.is_busy = False
            if thread.is_main:  # Printing calls ops that would pass for an update by hand.
                self._where.stage = stage

    def note_read(self, tensor: Tensor) -> None:
        where, summary = self._where, self._journal.summary
        with self._guard, Unobserved():
            if not (readable([tensor]) and (recipe := self.recipe_of(tensor))):
                return
            if tensor.numel() == 1 and tensor.is_floating_point():
                self._numbers.append(TensorBase.item(tensor))
            if where.has_differentiated and summary.first_read is None:
                summary.first_read = where.step
            if where.thread.is_main and not (progress.thread.is_in_model or where.is_loading):
                self._check("results" if where.has_differentiated else "outputs", tensor)
                self._mark(MarkKind.RESULT, tensor, _digest(recipe, tensor.storage_offset()))

    def _check(self, what: str, tensor: Tensor) -> None:
        """Note a non-finite value in the tensor. Minus infinity does not count, as it is how scores are masked."""
        if tensor.is_floating_point() and tensor.numel():
            self._journal.check_finite(what, widened(tensor).max().clamp(min=0).item(), self._where.step)

    def _mark(self, kind: MarkKind, tensor: Tensor, recipe: int) -> Mark:
        journal = self._journal
        if self._counted is not journal.marks:  # A new step, or a forked process.
            self._counts, self._counted = Counter(), journal.marks
        place = journal.place(kind, Phase.FORWARD, user_site())
        found = mark(kind, place, len(journal.calls), [_without_masks(tensor)], MANY_SHADOWS)._replace(recipe=recipe)
        self._counts[place] += 1
        if (count := self._counts[place]) > MOST_OUTPUTS_OF_A_LINE + 1:
            journal.marks[self._latest[place]] = _joined(journal.marks[self._latest[place]], found, count)
        else:
            self._latest[place] = len(journal.marks)
            journal.marks.append(found)
        return found

    def _constant(self, value: Any) -> Any:
        """A number among an op's arguments, also one in a tensor, unless rounding or the dtype decides it."""
        if type(value) is float and (value in LIMITS or value in self._numbers):
            return None
        if type(value) in (int, float):
            return value
        numbers = [tensor for tensor in tensors_of(value) if tensor.numel() == 1 and not self.recipe_of(tensor)]
        return [rough_digest(tensor) for tensor in readable(numbers)] or None

    def recipe_of(self, tensor: Tensor) -> int:
        return self._recipes.get(TensorBase.untyped_storage(tensor), 0) if is_plain_tensor(tensor) else 0


def _digest(*parts: Any) -> int:
    return zlib.crc32(repr(parts).encode()) + SOURCE + 1


def _joined(earlier: Mark, later: Mark, count: int) -> Mark:
    """Merge two marks into one. The signs vary, so that the shadows of like values do not add up."""
    sign = 1 if hashlib.sha256(str(count).encode()).digest()[0] % 2 else -1
    return earlier._replace(
        size=earlier.size + later.size,
        digest=_digest(earlier.digest, later.digest),
        norm=math.hypot(earlier.norm, later.norm),
        shadows=[one + sign * other for one, other in zip(earlier.shadows, later.shadows, strict=True)],
    )


def _without_masks(tensor: Tensor) -> Tensor:
    """Zero the masked elements. A mask is often the lowest number of its dtype, which settings change."""
    if not tensor.is_floating_point():
        return tensor
    wide = widened(tensor)
    return wide.masked_fill(wide < max(torch.finfo(tensor.dtype).min / 2, -1e30), 0)


for _function in Outputs.note_returned, Outputs.note_read:
    hide_from_compiler(_function)
