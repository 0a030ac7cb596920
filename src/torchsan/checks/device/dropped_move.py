"""A tensor was copied to the GPU, and the script goes on with the original."""

import ast
from itertools import pairwise

from torchsan.checks.check import on
from torchsan.checks.device.strays import stray_in
from torchsan.checks.labels import label, rewritten, where
from torchsan.findings import Finding
from torchsan.findings.rules.device import DROPPED_MOVE
from torchsan.probe import source
from torchsan.probe.faults import MixedDevices
from torchsan.probe.frames import Site


@on(MixedDevices)
def dropped_move(fault: MixedDevices) -> Finding | None:
    stray = stray_in(fault)
    for copy in reversed(stray.origin.copies):
        if copy.site is None or copy.device != stray.partner.get_device():
            continue
        statement = _bare_chain(copy.site)
        if statement is None and copy.was_used:
            continue
        receiver = _receiver(statement.value) if statement else None
        if receiver in _loop_variables(copy.site):
            receiver = None
        return stray.explained(
            DROPPED_MOVE,
            f"{stray.name} is still on {where(stray.tensor)}, because its copy on {where(stray.partner)} is never used",
            cause=label(copy.site, "returns a copy, and leaves the tensor where it is"),
            fix="go on with the result" if receiver else "store the result where the tensor is read from later",
            edit=rewritten(copy.site, statement, f"{receiver} = {{}}") if receiver else None,
        )
    return None


def _bare_chain(site: Site) -> ast.Expr | None:
    """The statement, if it is nothing but a chain of method calls, as in `x.to(device).float()`."""
    nodes = source.nodes_around(site)
    for inner, outer in pairwise(nodes):
        if isinstance(outer, ast.Expr):
            return outer
        if isinstance(outer, ast.Attribute) and (outer.attr.endswith("_") or outer.attr == "backward"):
            return None
        if not isinstance(outer, ast.Attribute) and getattr(outer, "func", None) is not inner:
            return None
    return None


def _loop_variables(site: Site) -> set[str]:
    """Assigning to one of these leaves the collection as it was."""
    loops = (node for node in source.nodes_around(site) if isinstance(node, ast.For))
    passing = (loop for loop in loops if len(loop.body) == 1)
    return {node.id for loop in passing for node in ast.walk(loop.target) if isinstance(node, ast.Name)}


def _receiver(node: ast.expr) -> str | None:
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        node = node.func.value
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) else None
