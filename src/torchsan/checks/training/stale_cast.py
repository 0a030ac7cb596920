"""One autocast block spans several steps, and goes on using its first casts of the weights."""

import ast

from torchsan.checks import edits
from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training.books import Books
from torchsan.checks.training.opening import early
from torchsan.compat.internals import number_of_node
from torchsan.findings import Finding
from torchsan.findings.rules.training import STALE_CAST
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import Backward, Step
from torchsan.probe.events.program import AutocastEntered
from torchsan.probe.values import nodes_of


class StaleCast:
    def __init__(self) -> None:
        self._block: Stack = ()
        self._casts: dict[int, tuple[int, int]] = {}
        """For each weight, the node of its latest cast, and the steps that its optimizer had taken."""
        self._has_stepped_inside = False

    @on(AutocastEntered, Step)
    @early
    def note_block(self, event: AutocastEntered | Step) -> None:
        self._has_stepped_inside = isinstance(event, Step) and bool(self._block)
        self._block = self._block if isinstance(event, Step) else user_stack()

    @on(Backward)
    @early
    def stale(self, backward: Backward) -> Finding | None:
        if not self._block:
            return None
        books = [book for book in core.of_episode(Books).all if book.created]
        steps, stale = {key: book.steps for book in books for key in book.weights}, 0
        for node in nodes_of(backward.outputs):
            weight = getattr(node.next_functions[0][0], "variable", None) if node.name() == "ToCopyBackward0" else None
            if weight is not None and id(weight) in steps:
                cast, earlier = (number_of_node(node), steps[id(weight)]), self._casts.get(id(weight))
                stale += earlier is not None and earlier[0] == cast[0] and earlier[1] < cast[1]
                self._casts[id(weight)] = cast
        if not stale or not self._has_stepped_inside:
            return None
        site, block = self._block[0], source.enclosing(self._block[0], ast.With)
        calls = [item.context_expr for item in block.items] if block and block.lineno == site.line else []
        call = next(
            (each for each in calls if isinstance(each, ast.Call) and source.called_name(each) == "autocast"), None
        )
        return Finding(
            STALE_CAST,
            f"the forward pass uses 16-bit copies of {stale} parameters that were made before the last step, "
            "so it never sees an update",
            cause=label_at(self._block, "keeps its casts of the weights until the block ends"),
            symptom=label_at(user_stack(), "computes the gradients of the old weights"),
            fix="put only the forward pass and the loss inside `autocast`, or give it `cache_enabled=False`",
            edits=edits.with_keyword(site, call, "cache_enabled", "False") if call else [],
        )
