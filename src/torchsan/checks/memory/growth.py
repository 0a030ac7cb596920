"""The GPU's memory grows with each repeat of a phase or with each step, by tensors that the script does not need."""

import ast
import gc
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchsan.checks import keepers
from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.memory.graph_kept import KeptGraphs
from torchsan.checks.memory.piles import Pile, Piles
from torchsan.checks.memory.sizes import forecast, gpu_storages, is_out_of_memory
from torchsan.compat.graphs import node_of
from torchsan.compat.internals import TensorBase, all_tensors, base_of, has_parts, no_torch_function
from torchsan.findings import Finding
from torchsan.findings.rules.memory import GROWTH
from torchsan.numeric.tape.calls import Tapes
from torchsan.probe import bus, core
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.holders import MOST_ITEMS, Held, held_tensors
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.faults import Fault
from torchsan.probe.events.loop import Batch, InferenceCall, ModelCall, OptimizerCreated, Step
from torchsan.probe.events.program import Crash, Exit, Uncaught, Unchecked
from torchsan.probe.loop.progress import Progress
from torchsan.probe.tensors.origins import origin_of_storage
from torchsan.stored.sizes import in_units

LEAST_STORAGE, LEAST_GROWTH = 1 << 10, 4 << 10
LEAST_SHARE, LEAST_UNNAMED_SHARE = 0.01, 0.05
"""Of all that is on the GPUs, for a phase."""
MOST_PREFETCHED = 3
STEP, CALL, FOLD = "step", "model call", "new optimizer"


class Size(NamedTuple):
    items: int = 0
    storages: int = 0
    bytes: int = 0


class Holding(NamedTuple):
    """A container or a tensor, with the bytes of its storages. None stands for all that no variable leads to."""

    holder: Held | None
    storages: dict[Any, int]

    @property
    def size(self) -> Size:
        container, size = self.holder and self.holder.container, sum(self.storages.values())
        items = container.__len__(self.holder.value) if self.holder and container else 0
        count, size = (each * max(items, MOST_ITEMS) // MOST_ITEMS for each in (len(self.storages), size))
        return Size(items or size, count, size)


@dataclass
class Suspect:
    pile: Pile
    finding: Finding | None = None
    """Made once it has grown twice."""
    doubt: str = ""
    """What to say if the run does not show whether it is needed."""


@dataclass
class Series:
    """The measurements of one loop."""

    sizes: deque[tuple[int, dict[str, Size]]] = field(default_factory=lambda: deque(maxlen=3))
    suspects: dict[str, Suspect] = field(default_factory=dict)


class Growth:
    """Measures what the script holds at repeats 1 to 4 of each phase, and then at 8, 16 and so on.

    What grows is followed, and judged at the end: only then is it known that nothing came back for it.
    """

    def __init__(self) -> None:
        self._series = defaultdict[object, Series](Series)
        self._repeats, self._step_at_repeat = Counter[object](), dict[object, int]()
        self._passes_at_start: int | None = None
        self._has_loader = False
        self._training, self._evaluated, self._calls = set[int](), set[int](), 0

    @on(Step)
    @bus.only_while(lambda _: core.steps_done().bit_count() == 1)
    def stepped(self, step: Step) -> None:
        if step.count.bit_count() == 1:
            self._measure(STEP, (), step.count)

    @on(ModelCall)
    @bus.only_while(lambda self: bus.is_unsteady() or self._evaluated)
    def model_called(self, call: ModelCall) -> None:
        if call.module.training:
            self._training.add(id(call.module))
            self._evaluated.discard(id(call.module))

    @on(InferenceCall)
    def inference_called(self, call: InferenceCall) -> None:
        if call.module.training:
            return
        if id(call.module) in self._training:
            self._training.remove(id(call.module))
            self._evaluated.add(id(call.module))
            bus.refresh()
            if not self._has_loader and has_parts(call.module):
                self._repeat("evaluation", least_steps=2)
        elif not torch.is_grad_enabled():
            self._calls += 1
            if self._calls >= 4 and not self._calls & (self._calls - 1):
                self._measure(CALL, (), self._calls)

    @on(Batch)
    def batch_drawn(self, batch: Batch) -> None:
        """Take it for an epoch when a loader starts and is trained on, unless another's batches come in between."""
        passes = core.of_episode(Progress).backward_passes
        if batch.position == 1 or batch.position > MOST_PREFETCHED:
            self._passes_at_start = passes if batch.position == 1 else None
        elif self._passes_at_start not in (None, passes):
            self._passes_at_start, self._has_loader = None, True
            self._repeat("epoch")

    @on(OptimizerCreated)
    def optimizer_created(self, _: OptimizerCreated) -> None:
        self._repeat(FOLD)

    @on(Fault, before="device.out_of_memory memory.graph_kept")
    def out_of_memory(self, fault: Fault) -> Finding | None:
        return next((each.finding for each in self._suspects()), None) if is_out_of_memory(fault) else None

    @on(Uncaught)
    def crashed(self, _: Uncaught) -> None:
        self._series.clear()

    @on(Crash, Exit)
    def ended(self, event: Crash | Exit) -> Finding | None:
        """Report the first suspect. One that a reading would explain counts only if none can have been missed."""
        suspects, piles = self._suspects(), core.of_episode(Piles)
        self._series.clear()
        for each in suspects:
            if (piles.has_seen_all and type(event) is Exit) if each.pile.is_gathering else piles.sees_calls:
                return each.finding
        for each in suspects[:1]:
            bus.publish(Unchecked(each.doubt), even_if_muted=True)
        return None

    def _suspects(self) -> list[Suspect]:
        is_explained = core.of_episode(KeptGraphs).are_found  # No variable leads to what a graph has saved.
        named = (pair for series in self._series.values() for pair in series.suspects.items())
        followed = (each for name, each in named if name or not is_explained)
        return [each for each in followed if each.finding and not each.pile.is_needed]

    def _repeat(self, unit: str, least_steps: int = 1) -> None:
        key, step = (unit, user_stack()), core.steps_done()
        earlier, self._step_at_repeat[key] = self._step_at_repeat.get(key), step
        if earlier is None or step - earlier >= least_steps:
            count = self._repeats[key] = self._repeats[key] + 1
            if count <= 4 or not count & (count - 1):
                self._measure(*key, count)

    def _measure(self, unit: str, stack: Stack, count: int) -> None:
        if not torch.cuda.is_initialized():
            return
        scene, series, is_phase = Scene.here(), self._series[unit, stack], unit not in (STEP, CALL)
        holdings, total = _census(scene, with_unnamed=is_phase and count > 1)
        series.sizes.append((count, {name: each.size for name, each in holdings.items()}))
        for name in {**holdings, **series.suspects}:
            holder, suspect = holdings[name].holder if name in holdings else None, series.suspects.get(name)
            least = max(LEAST_GROWTH, is_phase * total * (LEAST_SHARE if name else LEAST_UNNAMED_SHARE))
            rises = _rises(series, name, least)
            if not rises and suspect:
                series.suspects.pop(name).pile.is_needed = True
            if not rises or (suspect and suspect.pile.is_needed):
                continue
            if suspect is None:
                is_one_tensor = holder is not None and holder.container is None
                pile = Pile(ModelCall if unit == CALL else Step, is_per_phase=is_phase, is_one_tensor=is_one_tensor)
                suspect = series.suspects[name] = Suspect(pile)
                core.of_episode(Piles).follow(suspect.pile)
            suspect.pile.is_gathering = not is_phase or rises[0].items == 1
            suspect.pile.extend(holdings[name].storages, rises[0].storages)
            if len(rises) == 2 and suspect.finding is None:
                suspect.finding = _finding(holdings[name], rises[0].bytes, unit, scene.stack, total)
                suspect.doubt = (
                    f"{f'`{name}`' if name else 'the memory in use'} grew by {in_units(rises[0].bytes)} with each "
                    f"{unit}, and this run does not show whether that is needed, or ever ends"
                )


def _rises(series: Series, name: str, least: float) -> list[Size]:
    """List the growth for each round, the latest first, as far back as it was large."""
    rises = []
    for (now, later), (then, earlier) in pairwise(reversed(series.sizes)):
        pairs = zip(later.get(name, Size()), earlier.get(name, Size()), strict=True)
        rise = Size(*(-((old - new) // (now - then)) for new, old in pairs))
        if rise.items <= 0 or rise.bytes < least:
            break
        rises.append(rise)
    return rises


def _census(scene: Scene, with_unnamed: bool) -> tuple[dict[str, Holding], int]:
    """Return what can grow, by name and the innermost first, and the bytes of all that is on the GPUs."""
    found: dict[int, Holding] = {}
    everything: dict[Any, int] = {}
    # The latest item of a list often has a variable too, and must count for both.
    for tensor in held_tensors(scene, lambda held: (id(held.value), any(each.container for each in held.path[1:]))):
        storages = gpu_storages([tensor.value], LEAST_STORAGE)
        everything |= storages | gpu_storages([_gradient_of(tensor.value)] if with_unnamed else [])
        for each in _holders_of(tensor) if storages and node_of(tensor.value) is None else ():
            is_unbounded = each.container not in (None, tuple) and not (each.container is deque and each.value.maxlen)
            if is_unbounded or (each is tensor and not each.key.startswith("[") and base_of(each.value) is None):
                found.setdefault(id(each.value), Holding(each, {})).storages.update(storages)
    ordered = sorted(found.values(), key=lambda each: -len(each.holder.path) if each.holder else 0)
    holdings, total = {each.holder.name: each for each in ordered if each.holder}, sum(everything.values())
    if with_unnamed and sum(_unnamed(everything).values()) >= LEAST_UNNAMED_SHARE * total:
        gc.collect()  # They may be garbage.
        holdings[""] = Holding(None, _unnamed(everything))
        total += holdings[""].size.bytes
    return holdings, total


def _holders_of(tensor: Held) -> list[Held]:
    """Leave out the parts of an optimizer, such as the history of L-BFGS: what its step reads cannot be seen."""
    path = tensor.path
    return next((path[at:] for at, each in enumerate(path) if issubclass(type(each.value), Optimizer)), path)


def _gradient_of(tensor: Tensor) -> Tensor | None:
    with no_torch_function():
        return TensorBase.grad.__get__(tensor) if tensor.is_leaf else None


def _unnamed(named: dict[Any, int]) -> dict[Any, int]:
    """Return the other storages on the GPUs, such as those in closures or in a library's globals.

    Those on the tape count as empty: it may be all that holds them.
    """
    with no_torch_function():
        storages = gpu_storages([each for each in all_tensors() if node_of(each) is None], LEAST_STORAGE)
    ours = gpu_storages(each for tape in core.of_episode(Tapes).latest_first() for each in tape.tensors_held())
    return {storage: 0 if storage in ours else size for storage, size in storages.items() if storage not in named}


def _finding(holding: Holding, growth: int, unit: str, stack: Stack, total: int) -> Finding | None:
    holder, is_phase = holding.holder, unit not in (STEP, CALL)
    adding = [use for use in keepers.uses_of(holder, stack) if use.adds] if holder else []
    for named in holder.path if holder and is_phase else ():  # A library's list, as of a metric that is never reset.
        adding = adding or list(filter(_is_given_something, keepers.uses_of_name(named, stack)))
    if keeper := min(adding, key=lambda use: use.distance_from(stack), default=None):
        cause = keepers.label_of(keeper, stack, "keeps adding to it")
    elif is_phase and growth >= LEAST_UNNAMED_SHARE * total:
        origins = {origin_of_storage(storage): size for storage, size in holding.storages.items()}
        origin = max(origins, key=lambda each: (not each.is_derived, origins[each]))
        made = label_at(origin.stack, "they are computed from this" if origin.is_derived else "puts them on the GPU")
        cause = made or label_at(stack, f"each {unit} begins with more")
    else:
        return None
    if holder:
        message = f"`{holder.name}` holds more of the GPU's memory with each {unit}, and nothing limits it"
        fix = "clear it once it has been used, give it a limit, or keep its tensors on the CPU with `.cpu()`"
    else:
        message = f"each {unit} leaves tensors on the GPU that none of the script's variables leads to"
        fix = "release what keeps them, such as a hook, a closure, a cached function or a library's registry"
    return Finding(GROWTH, message, cause, fix, notes=[forecast(growth, unit)], step=core.step_number())


def _is_given_something(use: keepers.Use) -> bool:
    """Whether a mention calls the object, or a method of it, with arguments."""
    around = pairwise(source.nodes_at(use.site.file, use.name)[:3])
    return any(isinstance(call, ast.Call) and call.func is called and call.args for called, call in around)
