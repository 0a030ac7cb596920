"""Autograd refuses a write to a leaf, or to a view that it cannot follow."""

import ast
import re
from dataclasses import replace

import torch

from torchsan.checks import edits
from torchsan.checks.autograd import rewrites
from torchsan.checks.autograd.writes import Built, Writes
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at
from torchsan.compat.internals import MODULE_CALL_CODE
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.autograd import FORBIDDEN_WRITE
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site
from torchsan.probe.events.faults import Failure

LEAF = re.compile(r"(a view of )?a leaf Variable that requires grad (is being|has been) used in an in-place")
VIEW = re.compile(r"(?:of (\w+?)(?:Backward\d*)? is a view|was created in \w+ mode) and .*?(is being|has been) modif")


@on(Failure)
def forbidden_write(failure: Failure) -> Finding | None:
    scene, leaf, view = failure.scene, LEAF.search(str(failure.error)), VIEW.search(str(failure.error))
    if not (leaf or view):
        return None
    stack = next((core.of_probe(Built).get(module) for module in scene.modules[:1]), None) or scene.stack
    if view and view[2] == "has been":
        stack = next(
            (write.stack for each in scene.tensors() for write in core.of_episode(Writes).to(each)[-1:]), stack
        )
    mend = _without_gradients if leaf and not scene.frame_running(MODULE_CALL_CODE) else rewrites.out_of_place
    made = f"a view that comes from `{view[1]}`" if view and view[1] else "a view that was taken with gradients off"
    what = f"{leaf[1] or ''}a leaf that requires a gradient" if leaf else made
    fix = "to set its values, write under `torch.no_grad()`; to compute with it, make a new tensor or a `.clone()`"
    cause, edit = label_at(stack, "writes in place"), mend(stack[0]) if stack else []
    message = f"{what} is changed in place while autograd is recording"
    return finding(FORBIDDEN_WRITE, scene, message, cause=cause, symptom="is refused", fix=fix, edits=edit)


def _without_gradients(site: Site) -> list[Edit]:
    statement, name = source.enclosing(site, ast.stmt), edits.imported_as(torch, site)
    if not name or not statement or hasattr(statement, "body"):
        return []
    block = edits.before_statement(site, statement, f"with {name}.no_grad():")
    return [replace(each, replacement=each.replacement + ("\t" if "\t" in each.source else "    ")) for each in block]
