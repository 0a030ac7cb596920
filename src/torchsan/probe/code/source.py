"""Read the source code behind a site, once something is wrong."""

import ast
import functools
import linecache
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

from torchsan.compat.internals import MODULE_TABLES
from torchsan.probe.code.frames import Site, variables_of
from torchsan.runlog.secrets import lines_without_secrets

N = TypeVar("N", bound=ast.AST)
Position = tuple[int, int]
"""A line, and an offset into it in UTF-8 bytes, as Python counts."""
MOST_PARSES = 8
_parsing = threading.RLock()
"""Python 3.11 raises SystemError if two threads, such as replicas, build trees at once."""


def line_of(file: str, number: int) -> str:
    """Return a line as it is written, so it may hold a secret."""
    return linecache.getline(file, number).rstrip("\r\n")


def masked_line_of(file: str, number: int) -> str:
    return "".join(lines_without_secrets(file)[number - 1 : number]).rstrip("\r\n")


def column_of(text: str, offset: int) -> int:
    """Turn an offset in UTF-8 bytes into one in characters."""
    return len(text.encode(errors="surrogateescape")[:offset].decode(errors="ignore"))


def text_between(file: str, start: Position, end: Position) -> str:
    lines = [line_of(file, number) for number in range(start[0], end[0] + 1)]
    lines[-1] = lines[-1][: column_of(lines[-1], end[1])]
    return "\n".join(lines)[column_of(lines[0], start[1]) :]


def span_of(site: Site, *, whole_statement: bool = False) -> tuple[str, int, str, int, int]:
    """Return the file, the line, its text without secrets, and the columns of the instruction within that line."""
    line, end_line, start, end = site.position
    if whole_statement and (statement := enclosing(site, ast.stmt)) and statement.lineno == line:
        end_line, start, end = statement.end_lineno, statement.col_offset, statement.end_col_offset
    code = line_of(site.file, site.line)
    first = len(code) - len(code.lstrip()) if start is None else column_of(code, start)
    last = column_of(code, end) if end is not None and end_line == line else len(code.rstrip())
    return site.file, site.line, masked_line_of(site.file, site.line), first, last


@functools.cache
def tree_of(file: str) -> ast.Module:
    with _parsing, warnings.catch_warnings(action="ignore"):
        for _ in range(MOST_PARSES):
            try:
                return ast.parse("".join(linecache.getlines(file)))
            except SystemError:  # Another thread has built a tree meanwhile, as for the carets of a traceback.
                continue
            except (SyntaxError, ValueError):  # Edited since it was started.
                break
    return ast.Module([], [])


@functools.lru_cache(maxsize=1024)
def _nodes_around(file: str, position: tuple[int | None, ...]) -> tuple[ast.AST, ...]:
    line, end_line, column, end_column = position
    if line is None or end_line is None or column is None or end_column is None:
        return ()
    return tuple(_search(tree_of(file), (line, column), (end_line, end_column)))


def _search(parent: ast.AST, start: Position, end: Position) -> list[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.stmt | ast.expr):
            if found := _search(node, start, end):
                return [*found, node]
        elif start_of(node) <= start and end <= end_of(node):
            return [*_search(node, start, end), node]
    return []


def start_of(node: ast.stmt | ast.expr) -> Position:
    return node.lineno, node.col_offset


def end_of(node: ast.stmt | ast.expr) -> Position:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def nodes_around(site: Site) -> tuple[ast.AST, ...]:
    """Return the nodes that enclose the instruction, innermost first, or none where there is no source."""
    return _nodes_around(site.file, site.position)


def nodes_at(file: str, node: ast.expr) -> tuple[ast.AST, ...]:
    return _nodes_around(file, (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset))


def enclosing(site: Site, kind: type[N]) -> N | None:
    return next((node for node in nodes_around(site) if isinstance(node, kind)), None)


def call_at(site: Site) -> ast.Call | None:
    nodes = nodes_around(site)
    return nodes[0] if nodes and isinstance(nodes[0], ast.Call) else None


def called_name(call: ast.Call) -> str | None:
    """Return `zeros` for `torch.zeros(3)` and for `zeros(3)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """Look up a name or a dotted name in a frame, without running the user's code. None if it is not found."""
    return value_in(node, (variables_of(frame), frame.f_globals, frame.f_builtins))


def value_in(node: ast.AST, scopes: Sequence[Mapping[str, Any]]) -> Any:
    if isinstance(node, ast.Name):
        return next((scope[node.id] for scope in scopes if node.id in scope), None)
    if isinstance(node, ast.Attribute):
        try:
            held = object.__getattribute__(value_in(node.value, scopes), "__dict__")
        except AttributeError:
            return None
        tables = (held, *(held.get(table, {}) for table in MODULE_TABLES))
        return next((scope[node.attr] for scope in tables if node.attr in scope), None)
    return None


def values_in(node: ast.AST, frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield the names that a piece of code reads, in source order, each with its value."""
    names = [part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)]
    for name in sorted(names, key=start_of):
        if isinstance(name.ctx, ast.Load) or isinstance(node, ast.AugAssign):
            yield ast.unparse(name), value_of(name, frame)
