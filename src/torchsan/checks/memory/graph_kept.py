"""Graphs of many steps, or of many model calls that no backward pass uses, are alive at once."""

import ast
import gc
import weakref
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from torchsan.checks import edits, keepers
from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.checks.memory.sizes import forecast, gpu_storages, is_out_of_memory
from torchsan.compat.graphs import node_of, saved_by
from torchsan.compat.internals import no_torch_function
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.memory import GRAPH_KEPT
from torchsan.probe import bus, core
from torchsan.probe.code.holders import Held, held_tensors
from torchsan.probe.code.scene import Scene
from torchsan.probe.core import When
from torchsan.probe.events.faults import Fault
from torchsan.probe.events.loop import GraphUsed, ModelCall
from torchsan.probe.events.program import Exit, Uncaught
from torchsan.probe.loop.births import Birth, Births, birth_of
from torchsan.probe.loop.progress import Progress
from torchsan.probe.values import walk

LEAST_STEPS, LEAST_CALLS, MOST_CALLS_ON_ONE_BATCH, MOST_CALLS_LOOKED_AT = 3, 8, 32, 128
Round = Callable[[Birth], int]
"""The step or the model call of a birth."""
BY_STEP, BY_CALL = attrgetter("step"), attrgetter("calls")


class Suspicion(NamedTuple):
    """Graphs that a later backward pass may yet use, as in a sum of losses or a rollout."""

    finding: Finding
    births: weakref.WeakSet[Birth]
    is_by_pass: bool
    """They are spent instead, but with no update in between: they may be one step's, and then go with it."""

    @property
    def has_died_unused(self) -> bool:
        return not self.is_by_pass and len(set(map(BY_CALL, self.births))) < LEAST_STEPS


class KeptGraphs:
    def __init__(self) -> None:
        self._suspicions: list[Suspicion] = []
        self._trusted: set[object] = set()
        """The lines whose graphs have turned out to be used."""
        self._looked: dict[object, int] = {}
        self._step = self._steps_to_look = 0
        self._has_reported = False

    @property
    def are_found(self) -> bool:
        return self._has_reported or self._first_suspect() is not None

    @on(ModelCall, when=When.SAMPLED)
    def model_called(self, _: ModelCall) -> None:
        calls = core.of_episode(Progress).calls_in_pass
        if LEAST_CALLS < calls < MOST_CALLS_LOOKED_AT and calls % 4 == 1:
            self._look(BY_CALL, LEAST_CALLS, lambda birth: birth.used_by is None)

    @on(GraphUsed)
    @bus.only_while(lambda self: core.current.episode.pace or self._steps_to_look > 0 or self._suspicions)
    def pass_ended(self, used: GraphUsed) -> Finding | None:
        found = self._judge(used) if self._suspicions else None
        if found is None and used.step != self._step:
            self._step, self._steps_to_look = used.step, 2 if core.current.episode.pace else self._steps_to_look - 1
            if self._steps_to_look > 0:
                found = self._look(BY_STEP, LEAST_STEPS, lambda birth: birth.step < used.step)
        self._has_reported |= found is not None
        return found

    @on(Fault, before="device.out_of_memory")
    def out_of_memory(self, fault: Fault) -> Finding | None:
        return self._first_suspect() if is_out_of_memory(fault) else None

    @on(Uncaught)
    def crashed(self, _: Uncaught) -> None:
        self._suspicions.clear()

    @on(Exit)
    def ended(self, _: Exit) -> Finding | None:
        return self._first_suspect()

    def _first_suspect(self) -> Finding | None:
        return next((each.finding for each in self._suspicions if each.finding.identity not in self._trusted), None)

    def _judge(self, used: GraphUsed) -> Finding | None:
        """Trust the lines whose graphs this pass has used. Return the finding for graphs that have died unused."""
        self._trusted |= {
            finding.identity
            for finding, births, is_by_pass in self._suspicions
            if (not births if is_by_pass else any(birth.used_by is used for birth in births))
        }
        waiting = [each for each in self._suspicions if each.finding.identity not in self._trusted]
        dead = next((each for each in waiting if each.has_died_unused), None)
        self._suspicions = [each for each in waiting if each is not dead]
        core.of_episode(Births).follows_every_pass = bool(self._suspicions)
        return dead.finding if dead else None

    def _look(self, round_of: Round, least: int, counts: Callable[[Birth], bool]) -> Finding | None:
        """Search the script's variables, which is slow, if one line's graphs have piled up further than before."""
        births, piled, most = core.of_episode(Births), weakref.WeakSet[Birth](), 0
        for key, group in list(births.alive.items()):
            if (rounds := len(set(map(round_of, filter(counts, group))))) >= self._looked.get((key, least), least):
                self._looked[key, least], most = rounds + 1 if rounds == LEAST_STEPS else 2 * rounds, max(most, rounds)
                piled.update(filter(counts, group))
            elif not group:
                del births.alive[key]
        if not most:
            return None
        holder, held, kept = _holder_of(set(piled), round_of, least)
        if holder is None and round_of is BY_STEP and most > LEAST_STEPS:
            gc.collect()  # No variable leads to them, so they may be garbage.
            kept = set(piled) if len(set(map(BY_STEP, piled))) > LEAST_STEPS else set()
        if not kept or (holder and any(map(_is_pipeline, holder.path))):
            return None
        if round_of is BY_CALL and most < MOST_CALLS_ON_ONE_BATCH and holder and _is_of_one_batch(holder, held):
            return None
        spent = {birth.step for birth in kept if birth.used_by and not birth.used_by.creates_graph}
        is_by_pass = len(spent) >= LEAST_STEPS and not core.steps_done()
        if is_by_pass and not (held and keepers.keeper_of(held[0], ())):
            return None  # A library gathers them, and with no update they may be one step's micro-batches.
        finding = _finding(holder, held, kept, round_of)
        if len(spent) >= LEAST_STEPS and not is_by_pass:
            return finding
        self._suspicions.append(Suspicion(finding, weakref.WeakSet(kept), is_by_pass))
        births.follows_every_pass = True
        return None


def _holder_of(piled: set[Birth], round_of: Round, least: int) -> tuple[Held | None, list[Held], set[Birth]]:
    """Return the tensor or container that keeps graphs of enough rounds, the tensors in it, and those births."""
    found: dict[str, tuple[Held, list[Held], set[Birth]]] = {}
    for tensor in held_tensors(Scene.here()):
        reached = piled.intersection(filter(None, map(birth_of, walk([node_of(tensor.value)]))))
        for each in tensor.path if reached else ():
            if each is tensor or each.container:
                _, tensors, births = found.setdefault(each.name, (each, [], set()))
                tensors.append(tensor)
                births |= reached

    def rank(entry: tuple[Held, list[Held], set[Birth]]) -> tuple[bool, int, int]:
        """Prefer the innermost holder, and a running sum to what is computed from it."""
        holder, _, births = entry
        own = birth_of(node_of(holder.value)) if holder.container is None else None
        is_link = own is None or sum(birth.stack == own.stack for birth in births) > 1
        return is_link, len(holder.path), -len(births)

    enough = [entry for entry in found.values() if len(set(map(round_of, entry[2]))) >= least]
    return max(enough, key=rank) if enough else (None, [], set())


def _is_pipeline(held: Held) -> bool:
    """Whether this is a stage or a schedule of torch's, which holds the micro-batches of one step only."""
    return any(kind.__module__.startswith("torch.distributed.pipelining") for kind in type(held.value).__mro__)


def _is_of_one_batch(holder: Held, held: list[Held]) -> bool:
    """Whether a function keeps results for all the samples that it was given, as one for each class or view.

    Those do not grow with the data, and go when it returns.
    """
    site, variable = holder.site, holder.path[-1].key
    given = site.code.co_varnames[: site.code.co_argcount + site.code.co_kwonlyargcount]
    if variable not in site.code.co_varnames[len(given) :]:
        return False
    own = (each for each in held_tensors(Scene.here()) if each.site == site and each.name in given)
    with no_torch_function():
        samples = {each.value.size(0) for each in own if each.value.dim() > 1 and node_of(each.value) is None}
        return all(each.value.dim() and not each.value.is_nested and each.value.size(0) in samples for each in held)


def _finding(holder: Held | None, held: list[Held], kept: set[Birth], round_of: Round) -> Finding:
    rounds, unit = len(set(map(round_of, kept))), "step" if round_of is BY_STEP else "model call"
    latest, first = max(kept, key=attrgetter("number")), min(kept, key=attrgetter("number"))
    made = ((birth_of(node_of(held[0].value)) if held else None) or latest).stack
    keeper = keepers.keeper_of(held[0], made) if held else None
    nodes = list(walk(node_of(each.value) for each in held))
    weights = gpu_storages(getattr(node, "variable", None) for node in nodes)
    sizes = gpu_storages([*(each.value for each in held), *(tensor for node in nodes for _, tensor in saved_by(node))])
    size = sum(size for key, size in sizes.items() if key not in weights) // rounds
    is_used = any(birth.used_by for birth in kept)
    cause = keepers.label_of(keeper, made, "keeps the tensor with its graph")
    begun = label_at(first.stack[len(first.stack) - len(made) :] or first.stack, "the graph starts here")
    return Finding(
        GRAPH_KEPT,
        f"{f'`{holder.name}`' if holder else 'something'} keeps the autograd graphs of {rounds} {unit}s alive, "
        + ("after backward is done with them" if is_used else "and no backward pass uses them"),
        cause,
        trail=labels(begun) if begun and cause and not is_used and begun.line != cause.line else [],
        notes=[forecast(size, unit) if size >= 512 else f"the graphs' nodes fill the host's memory, {unit} by {unit}"],
        fix=f"keep a `.detach()` of it, or {'its `.item()`' if is_used else 'compute it under `torch.no_grad()`'}",
        edits=_detached(keeper, held[0], kept) if keeper else [],
        step=core.step_number(),
    )


def _detached(use: keepers.Use, held: Held, kept: set[Birth]) -> list[Edit]:
    """Detach what a statement stores, if that is one tensor, and no variable that the loss is computed from."""
    target = next(iter(getattr(use.statement, "targets", ())), getattr(use.statement, "target", None))
    if target is use.name:
        is_in_loss = any(birth.used_by for birth in kept if use.distance_from(birth.stack)[0] == 0)
        is_safe = use.adds and not is_in_loss and not held.key.startswith("[")
    else:
        is_whole = not isinstance(target, ast.Tuple) and not isinstance(use.stored, ast.Tuple | ast.List | ast.Dict)
        is_safe = is_whole and held.parent is not None and held.parent.container in (list, deque)
    is_safe = is_safe and "extend" not in ast.unparse(use.statement)
    return edits.suffixed(use.site, use.stored, ".detach()") if use.stored and is_safe else []
