"""A container of tensors on a GPU grows with each repeat of a phase, or with each step while nothing reads it."""

import ast
from collections import Counter, defaultdict, deque
from itertools import pairwise
from typing import NamedTuple

import torch

from torchsan.checks import keepers
from torchsan.checks.check import on
from torchsan.checks.memory.sizes import forecast, gpu_storages, is_out_of_memory
from torchsan.compat.graphs import node_of
from torchsan.compat.internals import has_parts
from torchsan.findings import Finding
from torchsan.findings.rules.memory import GROWTH
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.holders import MOST_ITEMS, Held, held_tensors
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.faults import Fault
from torchsan.probe.events.loop import Batch, ModelCall, OptimizerCreated, Step
from torchsan.probe.loop.progress import Progress

LEAST_STORAGE, LEAST_GROWTH, LEAST_SHARE = 1 << 10, 4 << 10, 0.01
MOST_PREFETCHED = 3
LIMIT = ("pop", "popleft", "popitem", "remove", "discard", "get", "sample", "choice", "choices")
STEP, CALL, FOLD = "step", "model call", "new optimizer"


class Size(NamedTuple):
    items: int
    bytes: int


class Growth:
    """Measures what the script holds at repeats 1 to 4 of each phase, and then at 8, 16 and so on."""

    def __init__(self) -> None:
        self._history = defaultdict[object, deque[tuple[int, dict[str, Size]]]](lambda: deque(maxlen=3))
        self._repeats, self._step_at_repeat = Counter[object](), dict[object, int]()
        self._passes_at_start: int | None = None
        self._has_loader = False
        self._training, self._calls = set[int](), 0
        self._found: Finding | None = None

    @on(Step)
    def stepped(self, step: Step) -> Finding | None:
        return None if step.count & (step.count - 1) else self._measure(STEP, (), step.count)

    @on(ModelCall)
    def model_called(self, call: ModelCall) -> Finding | None:
        if call.module.training:
            self._training.add(id(call.module))
        elif id(call.module) in self._training:
            self._training.remove(id(call.module))
            return (
                self._repeat("evaluation", least_steps=2) if not self._has_loader and has_parts(call.module) else None
            )
        elif not torch.is_grad_enabled():
            self._calls += 1
            return None if self._calls < 4 or self._calls & (self._calls - 1) else self._measure(CALL, (), self._calls)
        return None

    @on(Batch)
    def batch_drawn(self, batch: Batch) -> Finding | None:
        """Take it for an epoch when a loader starts and is trained on, unless another's batches come in between."""
        passes = core.of_episode(Progress).backward_passes
        if batch.position == 1 or batch.position > MOST_PREFETCHED:
            self._passes_at_start = passes if batch.position == 1 else None
        elif self._passes_at_start not in (None, passes):
            self._passes_at_start, self._has_loader = None, True
            return self._repeat("epoch")
        return None

    @on(OptimizerCreated)
    def optimizer_created(self, _: OptimizerCreated) -> Finding | None:
        return self._repeat(FOLD)

    @on(Fault, before="device.out_of_memory memory.graph_kept")
    def out_of_memory(self, fault: Fault) -> Finding | None:
        return self._found if is_out_of_memory(fault) else None

    def _repeat(self, unit: str, least_steps: int = 1) -> Finding | None:
        key, step = (unit, user_stack()), core.steps_done()
        earlier, self._step_at_repeat[key] = self._step_at_repeat.get(key), step
        if earlier is not None and step - earlier < least_steps:
            return None
        count = self._repeats[key] = self._repeats[key] + 1
        return self._measure(*key, count) if count <= 4 or not count & (count - 1) else None

    def _measure(self, unit: str, stack: Stack, count: int) -> Finding | None:
        if self._found or not torch.cuda.is_initialized():
            return None
        scene, history = Scene.here(), self._history[unit, stack]
        holders, sizes, total = _census(scene)
        history.append((count, sizes))
        for holder in sorted(holders, key=lambda holder: -len(holder.path)) if len(history) == 3 else ():
            series = [earlier.get(holder.name, Size(0, 0)) for _, earlier in history]
            growth = (series[2].bytes - series[1].bytes) // (count - history[1][0])
            is_large = growth >= max(LEAST_GROWTH, 0 if unit in (STEP, CALL) else LEAST_SHARE * total)
            if is_large and all(a.items < b.items and a.bytes < b.bytes for a, b in pairwise(series)):
                is_one_each = series[2].items - series[1].items == count - history[1][0]
                self._found = self._found or _finding(holder, growth, unit, scene.stack, is_one_each)
        return self._found


def _census(scene: Scene) -> tuple[list[Held], dict[str, Size], int]:
    """Return the containers and tensors that can grow, their sizes by name, and the bytes of all that is held."""
    holders: dict[int, tuple[Held, dict[int, int]]] = {}
    everything: dict[int, int] = {}
    # The latest item of a list often has a variable too, and must count for both.
    for tensor in held_tensors(scene, lambda held: (id(held.value), any(each.container for each in held.path[1:]))):
        storages = {key: size for key, size in gpu_storages([tensor.value]).items() if size >= LEAST_STORAGE}
        everything |= storages
        for each in tensor.path if storages and node_of(tensor.value) is None else ():
            is_unbounded = each.container not in (None, tuple) and not (each.container is deque and each.value.maxlen)
            if is_unbounded or (each is tensor and not each.key.startswith("[")):
                holders.setdefault(id(each.value), (each, {}))[1].update(storages)
    sizes = {}
    for holder, storages in holders.values():
        items = holder.container.__len__(holder.value) if holder.container else 0
        size = sum(storages.values()) * max(items, MOST_ITEMS) // MOST_ITEMS
        sizes[holder.name] = Size(items or size, size)
    return [holder for holder, _ in holders.values()], sizes, sum(everything.values())


def _finding(holder: Held, growth: int, unit: str, stack: Stack, is_one_each: bool) -> Finding | None:
    """Leave out what the script limits or gathers on purpose, such as an epoch's outputs or an ensemble's members."""
    uses = keepers.uses_of(holder, stack)
    adding = [use for use in uses if use.adds]
    if not uses and unit == FOLD:  # A library's own list, as of all the models that it has been given.
        adding = [use for use in keepers.uses_of_name(holder.path[-1], stack) if _is_given_something(use)]
    keeper = min(adding, key=lambda use: use.distance_from(stack), default=None)
    is_gathered = any(map(_reads, uses)) if unit in (STEP, CALL) else is_one_each and any(map(_takes_each, uses))
    is_ring = holder.container is list and not holder.key.startswith("[") and any(map(_overwrites, uses))
    if keeper is None or is_gathered or is_ring or any(map(_limits, uses)):
        return None
    return Finding(
        GROWTH,
        f"`{holder.name}` holds more of the GPU's memory with each {unit}, and nothing limits it",
        keepers.label_of(keeper, stack, "keeps adding to it"),
        notes=[forecast(growth, unit)],
        fix="clear it once it has been used, give it a limit, or keep its tensors on the CPU with `.cpu()`",
    )


def _is_given_something(use: keepers.Use) -> bool:
    _, method, call, *_ = *source.nodes_at(use.site.file, use.name), None
    return isinstance(call, ast.Call) and call.func is method and bool(call.args)


def _limits(use: keepers.Use) -> bool:
    """Whether a mention drops items, or treats them as those of a cache or a replay buffer."""
    if use.stored is not None:
        return isinstance(use.statement, ast.Assign) and use.adds and isinstance(use.stored, ast.Subscript)
    around = source.nodes_at(use.site.file, use.name)[1:]
    calls = [source.called_name(node) for node in around if isinstance(node, ast.Call)]
    match around:
        case (ast.Compare(), *_) | (ast.Subscript(ctx=ast.Del()), *_):
            return True
        case (ast.Call(func=ast.Name(id="len")), outer, *_):
            return "print" not in calls and not isinstance(outer, ast.FormattedValue)
    return isinstance(around[0], ast.Attribute | ast.Call) and bool(calls) and calls[0] in LIMIT


def _reads(use: keepers.Use) -> bool:
    """Whether a mention may use all the items, and does not only count them, clear them or take a fixed one."""
    match source.nodes_at(use.site.file, use.name)[1]:
        case ast.Subscript(slice=ast.Constant(value=int()) | ast.UnaryOp()) | ast.Call(func=ast.Name(id="len")):
            return False
        case ast.Attribute(attr="clear"):
            return False
    return use.stored is None


def _takes_each(use: keepers.Use) -> bool:
    """Whether a mention loops over the items, or hands them all to a function."""
    return _reads(use) and isinstance(
        source.nodes_at(use.site.file, use.name)[1], ast.For | ast.comprehension | ast.Call
    )


def _overwrites(use: keepers.Use) -> bool:
    return use.adds and isinstance(use.statement, ast.Assign) and isinstance(use.statement.targets[0], ast.Subscript)
