"""Note on autograd's nodes, in sampled steps, which line made them and which backward pass went through them.

The note lives in the node's `metadata`, so it dies with the node, and a weak reference tells whether a graph is alive.
"""

import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsan.compat.graphs import Node, node_of
from torchsan.compat.internals import has_parts, no_torch_function, number_of_node
from torchsan.compat.modes import next_node_number
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.core import When
from torchsan.probe.events.loop import BackwardEnded, GradientsReturned, GraphUsed, ModelCall, Traced
from torchsan.probe.loop.progress import MOST_CALLS_FOLLOWED, Progress, thread
from torchsan.probe.values import tensors_among, walk

KEY = "torchsan"


@dataclass(eq=False)
class Birth:
    """The making of the nodes of one call into torch, with the steps, passes and model calls that came before it."""

    stack: Stack
    number: int
    step: int
    passes: int
    calls: int
    used_by: GraphUsed | None = None


class _Numbers(threading.local):
    """Each thread numbers its nodes on its own."""

    seen = 0


def birth_of(node: Node | None) -> Birth | None:
    return None if node is None else node.metadata.get(KEY)


def _is_use_wanted(_: object) -> bool:
    return bus.is_unsteady() or bus.is_heard(GraphUsed)


class Births:
    def __init__(self) -> None:
        self.alive: defaultdict[object, weakref.WeakSet[Birth]] = defaultdict(weakref.WeakSet)
        """The births that still have a node, grouped by their stack and their model."""
        self.follows_every_pass = False
        self._in_pass = self._model = 0
        self._numbers, self._progress = _Numbers(), core.of_episode(Progress)

    @property
    def step(self) -> int:
        """The optimizer's steps so far, or the backward passes of a script that updates its weights by hand."""
        return core.steps_done() or self._progress.backward_passes - self._progress.passes_in_step

    @bus.on(ModelCall, when=When.SAMPLED)
    def on_model_call(self, call: ModelCall) -> None:
        if torch.is_grad_enabled() and has_parts(call.module):
            self._model = id(call.module)

    @bus.on(Traced, when=When.SAMPLED)
    def on_call(self, call: Traced) -> None:
        numbers, is_recording = self._numbers, torch.is_grad_enabled()
        if numbers.seen == next_node_number() or not is_recording or self._in_pass > MOST_CALLS_FOLLOWED:
            return
        numbers.seen, self._in_pass = next_node_number(), self._in_pass + 1

        def is_new(node: Node) -> bool:
            return thread.nodes_at_last_pass <= number_of_node(node) < numbers.seen and KEY not in node.metadata

        birth = Birth(user_stack(), numbers.seen, self.step, self._progress.passes, self._progress.calls)
        for node in walk(map(node_of, tensors_among([call.result])), is_new):
            node.metadata[KEY] = birth
        self.alive[birth.stack, self._model].add(birth)

    @bus.on(BackwardEnded)
    @bus.only_while(_is_use_wanted)
    def on_backward(self, ended: BackwardEnded) -> None:
        self._end_pass(ended.backward.outputs, creates_graph=False)

    @bus.on(GradientsReturned)
    @bus.only_while(_is_use_wanted)
    def on_gradients(self, returned: GradientsReturned) -> None:
        with no_torch_function():
            creates_graph = any(each.requires_grad for each in tensors_among([returned.gradients]))
        self._end_pass(tensors_among([returned.outputs]), creates_graph)

    def _end_pass(self, outputs: list[Tensor], creates_graph: bool) -> None:
        used = GraphUsed(user_stack(), self.step, self._progress.passes, creates_graph)

        def is_unmarked(node: Node) -> bool:
            """Spare the walk where one line makes many passes through one graph, as for the rows of a Jacobian."""
            earlier = (birth := birth_of(node)) and birth.used_by
            return not earlier or earlier is used or (earlier.step, earlier.stack) != (used.step, used.stack)

        if core.current.episode.pace or self.follows_every_pass:
            for birth in filter(None, map(birth_of, walk(map(node_of, outputs), is_unmarked))):
                birth.used_by = used
        self._in_pass = 0
        bus.publish(used)
