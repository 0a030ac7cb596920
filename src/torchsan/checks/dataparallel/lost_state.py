"""State that a replica assigns is lost. Scratch values and caches are lost too, and nobody misses them."""

import ast
import functools

import torch

from torchsan.checks.check import on
from torchsan.checks.labels import label
from torchsan.compat.internals import is_saved_buffer
from torchsan.findings import Finding, Label
from torchsan.findings.rules.dataparallel import LOST_STATE
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site
from torchsan.probe.dataparallel.lost_writes import LostWriteRead, WriteLost
from torchsan.probe.dataparallel.parallel_call import ReplicasStarting
from torchsan.probe.values import same_shapes, same_values

IN_PLACE = "keep it in a buffer and update that in place, or return it from `forward` and pass it back in"


class LostState:
    def __init__(self) -> None:
        self._guarded: set[tuple[type, str]] = set()
        self._weights: dict[int, list[torch.Tensor]] = {}

    @on(WriteLost)
    def lost(self, write: WriteLost) -> Finding | None:
        if all(same_values(write.kept, value) for value in write.values):
            return None
        is_saved = is_saved_buffer(write.module, write.name) and same_shapes(write.kept, write.values[0])
        if is_saved or (write.is_repeat and (_accumulates(write) or self._initialises_again(write))):
            symptom = label(write.call.site, "the next call starts from the old value")
            return _finding(write.module, write.name, write.site, symptom, IN_PLACE)
        if _guards_itself(write.site, write.name) and isinstance(write.values[0], bool | int):
            self._guarded.add((type(write.module), write.name))
        return None

    @on(LostWriteRead)
    def read(self, read: LostWriteRead) -> Finding:
        symptom = label(read.read_at, "reads the module itself, which never got the value")
        return _finding(
            read.module, read.name, read.written_at, symptom, "return it from `forward`, to have it gathered"
        )

    @on(ReplicasStarting)
    def note_weights(self, starting: ReplicasStarting) -> None:
        kinds = {kind for kind, _ in self._guarded}
        flagged = [module for module in starting.call.module.modules() if type(module) in kinds] if kinds else []
        self._weights = {id(module): [weight.detach().clone() for weight in module.parameters()] for module in flagged}

    def _initialises_again(self, write: WriteLost) -> bool:
        """Tell whether the weights changed in a call that lost a flag. A flag that guards only a cache is harmless."""
        self._guarded.discard((type(write.module), write.name))
        before = self._weights.get(id(write.module))
        return before is not None and not same_values(before, list(write.module.parameters()))


def _accumulates(write: WriteLost) -> bool:
    first, *others = write.values
    if _derives_from_itself(write.site, write.name) and same_shapes(write.kept, first):
        return True
    depends_on_samples = any(same_shapes(first, other) and not same_values(first, other) for other in others)
    return depends_on_samples and _is_read_before(write.site, write.name)


def _reads(node: ast.AST, name: str) -> bool:
    return any(isinstance(n, ast.Attribute) and n.attr == name and isinstance(n.ctx, ast.Load) for n in ast.walk(node))


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _statements_up_to(site: Site) -> list[ast.stmt]:
    """List the enclosing function's simple statements up to the site, latest first."""
    function, own = source.enclosing(site, ast.FunctionDef), source.enclosing(site, ast.stmt)
    if function is None or own is None:
        return []
    simple = (node for node in ast.walk(function) if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    return sorted((node for node in simple if node.lineno <= own.lineno), key=lambda node: -node.lineno)


@functools.cache
def _derives_from_itself(site: Site, name: str) -> bool:
    """Tell whether the old value flows into the new one, perhaps through local variables."""
    wanted: set[str] = set()
    for position, statement in enumerate(_statements_up_to(site)):
        if position == 0 or wanted & _names(statement, ast.Store):
            if _reads(statement, name) or (position == 0 and isinstance(statement, ast.AugAssign)):
                return True
            wanted |= _names(statement, ast.Load)
    return False


@functools.cache
def _is_read_before(site: Site, name: str) -> bool:
    return _guards_itself(site, name) or any(_reads(statement, name) for statement in _statements_up_to(site))


@functools.cache
def _guards_itself(site: Site, name: str) -> bool:
    return any(isinstance(node, ast.If) and _reads(node.test, name) for node in source.nodes_around(site))


def _finding(module: torch.nn.Module, name: str, site: Site, symptom: Label | None, fix: str) -> Finding:
    return Finding(
        LOST_STATE,
        f"`{type(module).__name__}.{name}` is assigned in a DataParallel replica, and the update is lost",
        cause=label(site, "sets it on a copy of the module that is thrown away", whole_statement=True),
        symptom=symptom,
        fix=fix,
    )
