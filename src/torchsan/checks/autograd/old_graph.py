"""A backward pass goes into a graph that an earlier pass has freed, or that belongs to an earlier step."""

import ast
import re
from dataclasses import replace

from torchsan.checks import edits, keepers
from torchsan.checks.autograd.graph import made_at, nodes_of, refusing
from torchsan.checks.autograd.modified_in_place import MODIFIED
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at, labels
from torchsan.compat.graphs import Node, node_of
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.autograd import GRAPH_CARRIED_OVER, GRAPH_FREED
from torchsan.probe import bus, core
from torchsan.probe.code import source
from torchsan.probe.code.holders import Held, held_tensors
from torchsan.probe.events.faults import Failure
from torchsan.probe.events.loop import GraphUsed
from torchsan.probe.loop.births import Births, birth_of
from torchsan.probe.loop.progress import Progress
from torchsan.probe.values import walk

FREED = "Trying to backward through the graph a second time"
UNSAMPLED = "torchsan notes the lines of a graph only in the first and in sampled steps, and not in compiled code"


class OldGraphs:
    def __init__(self) -> None:
        self._latest: dict[object, GraphUsed] = {}
        """The latest pass from each stack, and under None the latest of all. Those of steady steps are left out."""

    @on(GraphUsed)
    @bus.only_while(bus.is_unsteady)
    def pass_ended(self, used: GraphUsed) -> None:
        self._latest[used.stack] = self._latest[None] = used

    @on(Failure, before="autograd.modified_in_place")
    def failed(self, failure: Failure) -> Finding | None:
        is_freed, last = FREED in str(failure.error), self._last_pass()
        previous = last if last and last.stack == failure.scene.stack[:1] else self._latest.get(failure.scene.stack)
        if not (is_freed or MODIFIED.search(str(failure.error))):
            return None
        # The failed pass has freed nodes too, but only a pass that ends marks them.
        births = ((node, birth_of(node)) for node, _ in refusing(failure))
        node, first = next(((node, b.used_by) for node, b in births if b and (b.used_by or not is_freed)), (None, None))
        fate = "which the last backward pass has freed" if is_freed else "whose saved tensors have changed since"
        carried = _carried_over(failure, node, previous, fate) if node and previous else None
        return carried or (_freed(failure, node, first or last) if is_freed else None)

    def _last_pass(self) -> GraphUsed | None:
        seen, progress = self._latest.get(None), core.of_episode(Progress)
        if seen is None or seen.number == progress.passes or progress.site_of_pass is None:
            return seen
        return replace(seen, stack=(progress.site_of_pass,), number=progress.passes)


def _freed(failure: Failure, node: Node | None, first: GraphUsed | None) -> Finding:
    stack = first.stack if first else ()
    call = source.call_at(stack[0]) if stack and first and first.step == core.of_episode(Births).step else None
    can_retain = call and source.called_name(call) in ("backward", "grad") and node is not None
    return finding(
        GRAPH_FREED,
        failure.scene,
        "an earlier backward pass has freed a part of the graph that this one needs too",
        cause=label_at(stack, "frees what the graph has saved"),
        trail=labels(label_at(made_at(node), "is a part of both graphs")),
        symptom="goes through it again",
        notes=[UNSAMPLED] if node is None else [],
        fix="detach the shared tensor for the loss that should not train it, compute it anew, or add the losses up; "
        "if both passes are meant, give the first `retain_graph=True`",
        edits=edits.with_keyword(stack[0], call, "retain_graph", "True") if call and can_retain else [],
    )


def _carried_over(failure: Failure, failed: Node, previous: GraphUsed, fate: str) -> Finding | None:
    """Explain the error by the edge that leads from this round of a loop into the graph of an earlier one."""

    def is_old(node: Node | None) -> bool:
        return (birth := birth_of(node)) is not None and birth.passes < previous.number

    edges = ((new, *edge) for new in nodes_of(failure) if not is_old(new) for edge in new.next_functions)
    crossing = next((edge for edge in edges if is_old(edge[1]) and failed in walk([edge[1]])), None)
    if crossing is None or (birth := birth_of(crossing[1])) is None:
        return None
    new, old, position = crossing
    alike = [
        held
        for held in held_tensors(failure.scene)
        if (node := node_of(held.value)) and made_at(node) == birth.stack
        if (node.name(), held.value.output_nr) == (old.name(), position)
    ]
    nodes = (*nodes_of(failure), *(node_of(held.value) for held in alike))
    is_renewed = any(made_at(node) == birth.stack and not is_old(node) for node in nodes)
    if not is_renewed and birth.step == core.of_episode(Births).step:
        return None  # One result with several losses.
    kept = ((held, keepers.keeper_of(held, birth.stack)) for held in sorted(alike, key=lambda held: -len(held.path)))
    held, keeper = next((pair for pair in kept if pair[1]), (None, None))
    running = tuple(site for site in birth.stack if failure.scene.frame_running(site.code))
    name = f"`{(held.parent if held.parent and held.parent.container else held).name}`" if held else "a tensor"
    cause = keepers.label_of(keeper, running or birth.stack, "keeps it with its graph")
    taken = label_at(made_at(new), "uses it in a later step")
    fix = "detach it between steps" if is_renewed else "compute it anew in each step, or detach it if it is a constant"
    return finding(
        GRAPH_CARRIED_OVER,
        failure.scene,
        f"{name} leads back into the graph of an earlier step, {fate}",
        cause=cause,
        trail=labels(taken) if taken and cause and taken.line != cause.line else [],
        symptom="runs on into the old graph",
        fix=fix,
        edits=_detached_after_backward(held) if held and is_renewed else [],
    )


def _detached_after_backward(held: Held) -> list[Edit]:
    """Detach a tensor, or the tuple that it is in, after the statement of the loop that is running backward."""
    name, statement = held.name, source.enclosing(held.site, ast.stmt)
    value = f"{name}.detach()"
    if held.parent and type(held.parent.value) is tuple and set(map(type, held.parent.value)) == {type(held.value)}:
        name = held.parent.name
        value = f"tuple(each.detach() for each in {name})"
    is_in_loop = any(isinstance(node, ast.For | ast.While) for node in source.nodes_around(held.site))
    if statement is None or hasattr(statement, "body") or not is_in_loop or re.search(r"\[|\.\d", name):
        return []
    return edits.after_statement(held.site, statement, f"{name} = {value}")
