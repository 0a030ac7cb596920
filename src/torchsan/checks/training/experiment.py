"""Run a copy of the user's model on changed inputs, and see which elements of each call's result change."""

import contextlib
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.checks.training.opening import is_readable
from torchsan.compat.internals import no_torch_function
from torchsan.compat.modes import only_default_device
from torchsan.numeric.tape import call_state
from torchsan.probe.code.frames import Owner, Stack, owner_of, user_stack
from torchsan.probe.dataparallel.parallel_call import Arguments
from torchsan.probe.dataparallel.rerun import Copies, run_copy
from torchsan.probe.loop.function_traits import LOSS_ENDINGS
from torchsan.probe.patches import Patches
from torchsan.probe.values import blocks_of, tensors_given, tensors_in

T = TypeVar("T")
MOST_BYTES = 256 << 20
"""The limit for the model's weights, and for the results that are kept to compare with."""
ROUTING = ("topk", "sort", "argsort", "nonzero", "bincount", "unique", "masked_select", "index_add", "index_add_")
Maker = Callable[[], Tensor]
"""Makes an input anew for each run, which may write into it."""


class Unfit(BaseException):
    """The model cannot be experimented on. The script's own `except Exception` must not catch this."""


class Operation(NamedTuple):
    name: str
    stack: Stack
    operands: list[int]
    """The numbers of the operations that made them. The changed input is number 0."""
    given: list[torch.Size]
    shape: torch.Size
    is_floating: bool
    weights: list[nn.Parameter]


@dataclass
class Change:
    """Where a result differs from that of the unchanged input."""

    along: list[set[int]] = field(default_factory=list)
    """For each dimension, the indices at which some element differs. Empty if none does."""
    largest: float = 0.0


@dataclass
class Experiment:
    model: nn.Module
    arguments: Arguments
    input: Tensor
    autocast: call_state.Autocast
    is_training: bool = False
    operations: list[Operation] = field(default_factory=list)
    output: int = 0
    """The operation that made the prediction: the input of the model's own loss, or else its first output."""

    _unchanged: dict[int | None, dict[int, Tensor]] = field(default_factory=dict, init=False)

    def start(self) -> None:
        """Record the operations on the unchanged input."""
        self.operations, self._unchanged = [Operation("input", (), [], [], self.input.shape, True, [])], {}
        self._run(self.input.clone(), _Recorder(self, None))

    def changes(self, changed: Maker) -> Callable[[int], Change]:
        """Return a function that tells how an operation's result differs for another input.

        A sound model is asked only about its output. To compare the other results takes more memory than training.
        """
        compared = functools.cache(functools.partial(self._compare, changed))
        return lambda number: compared(number if number == self.output else None)[number]

    def _compare(self, changed: Maker, only: int | None) -> dict[int, Change]:
        if only not in self._unchanged:
            self._unchanged[only] = self._results(self.input.clone(), only, lambda _, value: value.clone())
        return self._results(changed(), only, lambda number, value: _change(self._unchanged[only][number], value))

    def _results(self, given: Tensor, only: int | None, take: Callable[[int, Tensor], T]) -> dict[int, T]:
        taken = {} if only else {0: take(0, given)}

        def note(number: int, value: Tensor) -> None:
            if number >= len(self.operations) or self.operations[number].shape != value.shape:
                raise Unfit
            if only in (None, number):
                taken[number] = take(number, value)

        self._run(given, recorder := _Recorder(self, note))
        if recorder.count != len(self.operations):
            raise Unfit
        return taken

    def _run(self, given: Tensor, recorder: "_Recorder") -> None:
        def run(twin: nn.Module, args: Any, kwargs: Any) -> None:
            twin.train(self.is_training)
            with recorder:
                output = twin(*args, **kwargs)
            predictions = [each for each in tensors_in(output) if each.dim() and each.is_floating_point()]
            if not self.output and predictions:
                self.output = recorder.numbers.get(predictions[0], 0)

        copies, recorder.numbers[given] = Copies(), 0
        copies[id(self.input)] = given, self.input
        with contextlib.ExitStack() as stack:
            stack.callback((patches := Patches()).undo)
            if torch.distributed.is_available():  # Every collective asks this first.
                refuse = functools.partial(_refuse_in, threading.current_thread())
                patches.wrap(torch.distributed.distributed_c10d, "_rank_not_in_group", refuse)
            for context in only_default_device(), torch.no_grad(), call_state.under(self.autocast):
                stack.enter_context(context)
            try:
                run_copy(self.model, self.arguments, run, copies)
            except Exception as error:
                raise Unfit from error


def can_be_copied(model: nn.Module) -> bool:
    """Whether a copy of the model is small enough, and would run none of the original's code or state."""
    weights = [*model.parameters(), *model.buffers()]
    if (
        not all(is_readable(each) or not each.numel() for each in weights)
        or sum(w.nbytes for w in weights) > MOST_BYTES
    ):
        return False
    for part in model.modules():
        forward = part.forward
        is_own = isinstance(forward, MethodType) and forward.__self__ is part
        if not is_own or type(part).__module__.startswith(("torch.distributed", "torch.nn.parallel", "torch.jit")):
            return False
        with contextlib.suppress(ValueError):  # A cell is empty.
            cells = (cell.cell_contents for cell in getattr(forward, "__closure__", None) or ())
            is_users = owner_of(getattr(getattr(forward, "__code__", None), "co_filename", "<>")) is Owner.USER
            if is_users and not all(callable(each) or isinstance(each, str | ModuleType) for each in cells):
                return False
    return True


def _refuse_in(thread: threading.Thread, original: Callable[..., Any], /, *args: Any) -> Any:
    """Let only the script's other threads through, such as one that saves a checkpoint."""
    if threading.current_thread() is thread:
        raise Unfit
    return original(*args)


class _Recorder(TorchFunctionMode):
    def __init__(self, experiment: Experiment, on_result: Callable[[int, Tensor], None] | None) -> None:
        """Without `on_result`, it lists the experiment's operations."""
        super().__init__()
        self._on_result, self._experiment, self._room, self.count = on_result, experiment, MOST_BYTES, 1
        self.numbers = WeakIdKeyDictionary()
        """For each tensor, the operation that last wrote it."""
        self._originals = set(map(id, (*experiment.model.parameters(), *experiment.model.buffers())))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands, name = tensors_given((*args, *(kwargs or {}).values())), getattr(func, "__name__", "")
        if not self._originals.isdisjoint(map(id, operands)) or "c10d" in str(getattr(func, "__module__", "")):
            raise Unfit
        result = func(*args, **(kwargs or {}))
        with no_torch_function():
            made = [self.numbers[each] for each in operands if each in self.numbers]
            if made and name in ROUTING:  # Experts with a capacity mix on purpose, and their shapes vary.
                raise Unfit
            if made and name.endswith(LOSS_ENDINGS) and not self._experiment.output:
                self._experiment.output = made[0]
            for tensor in tensors_given([args[0] if name == "__setitem__" else result]) if made else ():
                self.numbers[tensor] = self._note(name, made, operands, tensor)
        return result

    def _note(self, name: str, made: list[int], operands: list[Tensor], value: Tensor) -> int:
        operations, self._room = self._experiment.operations, self._room - value.numel() * value.itemsize
        if self._room < 0 or not (is_readable(value) or not value.numel()):
            raise Unfit
        if self._on_result:
            self._on_result(self.count, value)
        else:
            weights, given = [each for each in operands if isinstance(each, nn.Parameter)], [t.shape for t in operands]
            operations.append(
                Operation(name, user_stack(), made, given, value.shape, value.is_floating_point(), weights)
            )
        self.count += 1
        return self.count - 1


def _change(before: Tensor, after: Tensor) -> Change:
    """Compare two results. What differs by a thousandth of the largest change, or in its last bits, is rounding."""
    blocks = list(blocks_of(before.shape))
    is_floating = before.is_floating_point()

    def gaps(block: tuple[slice, ...]) -> Tensor:
        if not is_floating:
            return before[block] != after[block]
        return (after[block].float() - before[block].float()).abs_().nan_to_num_(0.0, 1.0)

    largest = max((float(gaps(block).max()) for block in blocks), default=0.0)
    along: list[set[int]] = []
    for block in blocks if largest else ():
        differs = gaps(block)
        if is_floating:
            rounding = before[block].float().abs().nan_to_num_(0.0, 0.0).mul_(4 * torch.finfo(before.dtype).eps)
            differs = differs > rounding.add_(largest / 1000)
        if differs.any():
            along = along or [set() for _ in block] or [{0}]
            for dim, side in enumerate(block):
                indices = differs.movedim(dim, 0).reshape(differs.size(dim), -1).any(1).nonzero()
                along[dim].update((indices.flatten() + side.start).tolist())
    return Change(along, largest)
