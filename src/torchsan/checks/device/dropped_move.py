"""A tensor was copied to the GPU, and the script goes on with the original."""

import ast
from itertools import pairwise
from types import FrameType
from typing import Any

import torch

from torchsan.checks.check import on
from torchsan.checks.device.strays import Stray, stray_in
from torchsan.checks.edits import insert, text_of
from torchsan.checks.labels import label, where
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.device import DROPPED_MOVE
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, variables_of
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.tensors.origins import Origin, origin_of


@on(MixedDevices, before="device.unmoved_attribute")
def dropped_move(fault: MixedDevices) -> Finding | None:
    stray = stray_in(fault)
    for copy in reversed(stray.origin.copies):
        if copy.site is None or copy.device != stray.partner.get_device():
            continue
        statement = _bare_chain(copy.site)
        if statement is None and copy.was_used:
            continue
        edits = _assignment(stray, copy, copy.site, statement) if statement else []
        return stray.explained(
            DROPPED_MOVE,
            f"{stray.name} is still on {where(stray.tensor)}, because its copy on {where(stray.partner)} is never used",
            cause=label(copy.site, "returns a copy, and leaves the tensor where it is"),
            fix="go on with the result" if edits else "store the result where the tensor is read from later",
            edits=edits,
        )
    return None


def _bare_chain(site: Site) -> ast.Expr | None:
    """Return the statement, if it is nothing but a chain of method calls, as in `x.to(device).float()`."""
    nodes = source.nodes_around(site)
    for inner, outer in pairwise(nodes):
        if isinstance(outer, ast.Expr):
            return outer
        if isinstance(outer, ast.Attribute) and (outer.attr.endswith("_") or outer.attr == "backward"):
            return None
        if not isinstance(outer, ast.Attribute) and getattr(outer, "func", None) is not inner:
            return None
    return None


def _assignment(stray: Stray, copy: Origin, site: Site, statement: ast.Expr) -> list[Edit]:
    """Assign the copy to the name that still holds the original, if the failing line would then get the copy."""
    target, frame = statement.value, stray.scene.frame_running(site.code)
    while isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
        target = target.func.value
    held = _assignable_value(target, frame) if frame else None
    if type(held) is not torch.Tensor or copy not in origin_of(held).copies:
        return []
    here = next(running for _, running in stray.scene.frames if running.code is site.code)
    for loop in set(source.nodes_around(site)) - set(source.nodes_around(here)):
        if isinstance(loop, ast.For) and ast.unparse(target) in map(ast.unparse, ast.walk(loop.target)):
            return []  # The collection would stay as it is.
    names = [name for name, value in stray.scene.named_values() if value is held and here == stray.scene.site]
    if names and isinstance(target, ast.Name) and target.id not in names:
        return []
    return insert(site, source.start_of(statement), f"{text_of(site, target)} = ")


def _assignable_value(target: ast.expr, frame: FrameType) -> Any:
    """Return what the target holds, or None if the code in this frame cannot assign to it."""
    if isinstance(target, ast.Name) and target.id in frame.f_code.co_freevars:
        return None
    if isinstance(target, ast.Name):
        return variables_of(frame).get(target.id)
    if not isinstance(target, ast.Subscript):
        return source.value_of(target, frame)
    container = source.value_of(target.value, frame)
    key = target.slice.value if isinstance(target.slice, ast.Constant) else source.value_of(target.slice, frame)
    if isinstance(container, list) and isinstance(key, int):
        return container[key] if -len(container) <= key < len(container) else None
    return container.get(key) if isinstance(container, dict) and isinstance(key, str | int) else None
