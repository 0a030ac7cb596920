"""Tape a module as one call in steady steps, once it has shown that running it again would repeat what it did.

Nothing inside such a call is watched, so it costs the same however deep the model is. A module is put to the test in
steps that are taped in full. One that fails stays on the tape call by call, and each of its parts has its own chance.
"""

import dis
import functools
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torchsan.compat.internals import REPLICA_KEY, no_torch_function, own_buffers, plain_attributes, version_of
from torchsan.compat.modes import GLOBAL_MODULE_HOOKS, has_hooks
from torchsan.numeric.tape.calls import Tape, values_in
from torchsan.probe import core
from torchsan.probe.core import When
from torchsan.probe.dataparallel.rerun import is_record
from torchsan.probe.loop.function_mode import is_resting
from torchsan.probe.loop.function_traits import LOSS_ENDINGS
from torchsan.probe.loop.progress import Progress
from torchsan.probe.values import NO_TENSORS, tensors_in

TRIALS, MOST_TRIALS = 2, 5
"""A module is trusted after the first number. Sampled steps try it up to the second, and for good once it is used."""
MOST_GRAPHS, MOST_COMPARISONS, DEPTH, MOST_ITEMS = 8, 4, 3, 32
PLAIN = NO_TENSORS | {Tensor, nn.Parameter, torch.device, torch.Size}
UNFIT = ("torch.distributed", "torch.nn.parallel", "torch.jit", "torch._dynamo")


@dataclass(eq=False, slots=True)
class WholeModule:
    """A module in one mode, and what its trials have shown. On the tape, it stands for the function that was called."""

    get: Callable[[], nn.Module | None]
    was_training: bool
    passed: int = 0
    has_failed: bool = False
    is_used: bool = False
    has_raised: bool = False
    """Set in a copy, which stands for one call that ended in an error."""
    has_loss: bool = False
    graphs: set[int] = field(default_factory=set)
    """The numbers of autograd nodes that its calls have made."""
    tried_on: Callable[[], Tape | None] = lambda: None
    hooks_seen: int = -1
    """How many hooks had been registered in the process when it was last seen to have none."""

    def note_graph(self, nodes: int) -> None:
        """Bring the checks back, since a graph of a new size shows that the module has taken another path."""
        if len(self.graphs) < MOST_GRAPHS:
            self.graphs.add(nodes)
            core.of_episode(Progress).restart()


class Trial(NamedTuple):
    """A call that changed nothing. It remains to be seen that nothing but its output is used later."""

    whole: WholeModule
    tape: Callable[[], Tape | None]
    end: int
    inside: set[int]
    """The ids of the `Value`s that it made and did not return."""


class WholeModules:
    def __init__(self, stock: set[type]) -> None:
        self._stock, self._episode = stock, core.current.episode
        self._known: dict[tuple[int, bool], WholeModule] = {}
        self._trials: list[Trial] = []
        self._states: dict[WholeModule, tuple[list[object], int]] = {}
        """For each module that was tried since the last update: its state, and how often that has been compared."""

    def of(self, module: nn.Module) -> WholeModule:
        if (whole := self._known.get(key := (id(module), module.training))) is None:
            held = weakref.ref(module, lambda _: self._known.pop(key, None))
            whole = self._known[key] = WholeModule(held, module.training)
        return whole

    def is_trusted(self, whole: WholeModule, module: nn.Module, args: Any, kwargs: Any) -> bool:
        if not is_resting() or whole.has_failed or whole.passed < TRIALS:
            return False
        if whole.hooks_seen != RemovableHandle.next_id:
            if not _runs_only_forward(module):
                return False
            whole.hooks_seen = RemovableHandle.next_id
        return (PLAIN.issuperset(map(type, args)) or _are_plain(args)) and (not kwargs or _are_plain(kwargs.values()))

    def is_due(self, whole: WholeModule, tape: Tape) -> bool:
        is_sampled = self._episode.pace is When.SAMPLED and (whole.is_used or whole.passed < MOST_TRIALS)
        is_wanted = bool(whole.graphs) and (whole.passed < TRIALS or is_sampled)  # A first call may be the only one.
        return is_wanted and not whole.has_failed and whole.tried_on() is not tape

    def begin_trial(self, whole: WholeModule, module: nn.Module, tape: Tape, inputs: Any) -> Callable[[Any], None]:
        """Note what the call must leave as it is. Return the function that takes its output."""
        whole.tried_on, start, effects = weakref.ref(tape), len(tape.calls), tape.effects
        with no_torch_function():
            is_fit, given = _runs_only_forward(module) and _are_plain(inputs), _given(inputs)
            self._states.setdefault(whole, (self._state_of(module) if is_fit else [], 0))

        def end(output: Any) -> None:
            with no_torch_function():
                whole.has_failed |= not is_fit or tape.effects != effects or given != _given(inputs)
                self.compare_state(whole)
                if not whole.has_failed:
                    self._follow_values(whole, tape, start, [*tensors_in(inputs), *module.parameters()], output)

        return end

    def compare_state(self, whole: WholeModule) -> None:
        """Fail a module that is no longer as its trial found it, whether it or the script has changed that."""
        state, count = self._states.get(whole, ([], MOST_COMPARISONS))
        if count < MOST_COMPARISONS and not whole.has_failed and (module := whole.get()) is not None:
            with no_torch_function():
                whole.has_failed, self._states[whole] = state != self._state_of(module), (state, count + 1)

    def before_update(self) -> None:
        """Compare the states for the last time, since a replay would come now."""
        if self._states:
            self._states = {whole: (state, 0) for whole, (state, _) in self._states.items()}
            for whole in list(self._states):
                self.compare_state(whole)
            self._states = {}

    def judge_trials(self, current: Tape) -> None:
        """Finish the trials whose tape has ended."""
        if not self._trials or (tape := self._trials[0].tape()) is current:
            return
        ended = [each for each in self._trials if each.tape() is tape]
        self._trials = self._trials[len(ended) :]
        if tape is None:
            return
        last_uses = {
            id(value): position
            for position, call in enumerate(tape.calls)
            for value in values_in((call.args, call.kwargs))
        }
        for trial in ended:
            trial.whole.has_failed |= any(last_uses.get(key, -1) >= trial.end for key in trial.inside)
            trial.whole.passed += 1

    def _follow_values(self, whole: WholeModule, tape: Tape, start: int, given: list[Tensor], output: Any) -> None:
        """Fail a call that has taken more than its arguments, its weights and constants."""
        calls, known = tape.calls[start:], set(map(id, given))
        inside = {id(value) for call in calls for value in values_in(call.results)}
        for value in (value for call in calls for value in values_in((call.args, call.kwargs))):
            if id(value) not in inside and id(tensor := value()) not in known:
                whole.has_failed |= value.is_result or (tensor is not None and tensor.requires_grad)
        whole.has_failed |= any(call.name == "register_hook" for call in calls)
        whole.has_loss |= any(call.name.endswith(LOSS_ENDINGS) for call in calls)
        inside -= {id(tape.values.get(id(tensor))) for tensor in _returned(output)}
        self._trials.append(Trial(whole, weakref.ref(tape), len(tape.calls), inside))

    def _state_of(self, module: nn.Module) -> list[object]:
        """Describe all that a second run could find changed in a module, other than the statistics of torch's own."""
        state: list[object] = [
            *map(id, module.parameters()),
            *(part.training == module.training for part in module.modules()),
        ]
        parts = [part for part in module.modules() if type(part) not in self._stock]
        for part in parts:
            state += [_digest(each) for held in (plain_attributes(part), own_buffers(part)) for each in held.values()]
        return state + [_digest(each) for kind in dict.fromkeys(map(type, parts)) for each in _named_by_forward(kind)]


def _given(inputs: Any) -> list[object]:
    """Describe a call's arguments, and the random streams that the tape does not keep."""
    numpy_random = sys.modules.get("numpy.random")
    return [_digest(inputs), random.getstate(), numpy_random and _digest(numpy_random.get_state())]


def _runs_only_forward(module: nn.Module) -> bool:
    for part in module.modules():
        state = vars(part)
        is_shared = type(part).__module__.startswith(UNFIT) or isinstance(part, nn.SyncBatchNorm)
        if is_shared or has_hooks(state) or "forward" in state or REPLICA_KEY in state:
            return False
    return not any(GLOBAL_MODULE_HOOKS)


def _are_plain(values: Iterable[Any]) -> bool:
    """Whether the tape can name all that these arguments hold."""
    for value in values:
        is_sequence = type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields"))
        parts = value.values() if type(value) is dict else value if is_sequence else None
        if type(value) not in PLAIN and (parts is None or not _are_plain(parts)):
            return False
    return True


def _returned(output: Any) -> list[Tensor]:
    """Return the tensors of an output that `Tape.name_results` finds."""
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, list | tuple) else ()
    return [output] if isinstance(output, Tensor) else [tensor for part in parts for tensor in _returned(part)]


def _named_by_forward(kind: Any) -> Iterator[object]:
    """Yield the globals, class attributes and variables of enclosing functions that a class's `forward` names."""
    if (code := getattr(kind.forward, "__code__", None)) is not None:
        yield from map(getattr(kind.forward, "__globals__", {}).get, _globals_in(code))
        yield from map(vars(kind).get, code.co_names)
        for cell in getattr(kind.forward, "__closure__", None) or ():
            try:
                yield cell.cell_contents
            except ValueError:  # It is empty.
                yield None


@functools.lru_cache(maxsize=256)
def _globals_in(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]


def _digest(value: Any, depth: int = DEPTH) -> object:
    """Return something that is equal for the same object later, unless that has changed."""
    kind = type(value)
    if kind in NO_TENSORS:
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or version_of(value)
    if isinstance(value, Iterator | random.Random | torch.Generator) or kind.__module__.startswith("numpy.random"):
        return object()
    if kind.__module__ == "numpy":
        return value.flat[:MOST_ITEMS].tobytes() if hasattr(value, "flat") else id(value)
    if depth and isinstance(value, dict | list | tuple | deque | set):
        items = value.values() if isinstance(value, dict) else value
        return len(items), [_digest(each, depth - 1) for each in islice(items, MOST_ITEMS)]
    return _digest(vars(value), depth) if is_record(value) and not isinstance(value, nn.Module) else id(value)
