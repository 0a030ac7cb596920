"""Find the statement of the user's code that keeps a tensor which the script is known to hold."""

import ast
import linecache
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from torchsan.checks.labels import label_at, label_node
from torchsan.findings import Label
from torchsan.probe.code import source
from torchsan.probe.code.frames import USER, Site, Stack, owner_of
from torchsan.probe.code.holders import Held

ADD = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "copy_", "add_", "lerp_")
DETACH = ("item", "detach", "tolist", "numpy")


class Use(NamedTuple):
    """One mention of a variable or an attribute. `site` is any site in its file."""

    site: Site
    name: ast.expr
    statement: ast.stmt
    stored: ast.expr | None
    adds: bool

    def distance_from(self, stack: Stack) -> tuple[int, int]:
        """Rank statements: those that are on the stack, then those that follow it closely, then the rest."""
        first, last = self.statement.lineno, self.statement.end_lineno or 0
        lines = enumerate(site.line for site in stack if site.file == self.site.file)
        ranks = ((0, depth) if first <= n <= last else (1 + (first < n), abs(first - n)) for depth, n in lines)
        return min(ranks, default=(3, 0))


def keeper_of(held: Held, stack: Stack) -> Use | None:
    """Return the statement that stored a tensor with its graph. `stack` is where the tensor was made."""
    stores = [use for use in uses_of(held, stack) if use.stored and _may_have_graph(use.stored)]
    is_item = held.parent is not None and held.parent.container not in (None, tuple)
    return min(stores, key=lambda use: (is_item and not use.adds, use.distance_from(stack)), default=None)


def label_of(use: Use | None, otherwise: Stack, text: str) -> Label | None:
    return label_node(use.site.file, use.statement, text) if use else label_at(otherwise, text)


def uses_of(held: Held, stack: Stack) -> list[Use]:
    """Return the uses of the innermost name on the way to a value, or of an outer one that the user's code adds to."""
    for depth, named in enumerate(each for each in held.path if not each.key.startswith("[")):
        uses = list(uses_of_name(named, stack))
        if any(use.adds or (use.stored and not depth) for use in uses):
            return uses
    return []


def uses_of_name(held: Held, stack: Stack) -> Iterator[Use]:
    name, code = held.key.removeprefix("."), held.site.code
    is_local = held.parent is None and name in (*code.co_varnames, *code.co_cellvars)
    function = source.enclosing(held.site, ast.FunctionDef) if is_local else None
    for site in [held.site] if held.parent is None else _user_files((held.site, *stack)):
        if any(name in line for line in linecache.getlines(site.file)):
            for node in ast.walk(function or source.tree_of(site.file)):
                is_named = getattr(node, "attr" if held.parent else "id", None) == name
                if is_named and isinstance(node, ast.expr) and (around := source.nodes_at(site.file, node)):
                    statement = next(each for each in around if isinstance(each, ast.stmt))
                    yield Use(site, node, statement, *_stored(node, around[1:], statement))


def _user_files(stack: Stack) -> list[Site]:
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = [file for file in loaded if isinstance(file, str) and file.endswith(".py") and owner_of(file) is USER]
    return list(
        {site.file: site for site in (*(Site(compile("", file, "exec"), 0) for file in files), *stack)}.values()
    )


def _stored(name: ast.expr, around: tuple[ast.AST, ...], statement: ast.stmt) -> tuple[ast.expr | None, bool]:
    """Return what a mention of a name stores, and whether that is added to what the name held."""
    node = name
    while isinstance(parent := around[0], ast.Subscript) and parent.value is node:
        node, around = parent, around[1:]
    if isinstance(getattr(node, "ctx", None), ast.Store) and (value := getattr(statement, "value", None)):
        is_read = ast.unparse(name) in (ast.unparse(part) for part in ast.walk(value) if type(part) is type(name))
        return value, is_read or node is not name or isinstance(statement, ast.AugAssign)
    match around:
        case (ast.Attribute(attr=method), ast.Call(func=called, args=[*_, last]), *_) if called is parent:
            return (last, True) if method in ADD else (None, False)
    return None, False


def _may_have_graph(value: ast.AST) -> bool:
    match value:
        case ast.Call(func=ast.Name(id=function)):
            return function not in ("float", "int", "len")
        case ast.Attribute(value=owner, attr=name):
            return name not in (*DETACH, "data") and _may_have_graph(owner)
        case ast.BinOp(left=factor, op=ast.Mult() | ast.Div()) if not isinstance(factor, ast.Constant):
            return _may_have_graph(factor)
    return isinstance(value, ast.Name) or any(map(_may_have_graph, ast.iter_child_nodes(value)))
