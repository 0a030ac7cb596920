"""Edits around the simple statement at which a stack stands."""

import ast

from torchsan.checks import edits
from torchsan.findings import Edit
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack
from torchsan.probe.code.source import end_of, start_of


def _statement_at(stack: Stack, *kinds: type[ast.stmt]) -> ast.stmt | None:
    statement = source.enclosing(stack[0], ast.stmt) if stack else None
    return statement if isinstance(statement, (ast.Expr, ast.Assign, *kinds)) else None


def add_before(stack: Stack, text: str) -> list[Edit]:
    statement = _statement_at(stack, ast.AugAssign, ast.Return)
    return edits.before_statement(stack[0], statement, text) if statement else []


def add_after(stack: Stack, text: str) -> list[Edit]:
    statement = _statement_at(stack, ast.AugAssign)
    return edits.after_statement(stack[0], statement, text) if statement else []


def remove(stack: Stack) -> list[Edit]:
    """Take the statement's lines out, unless it shares them or is alone in its block."""
    if (statement := _statement_at(stack)) is None:
        return []
    site, (line, _), around = stack[0], end_of(statement), source.nodes_around(stack[0])
    blocks = (getattr(parent, part, None) for parent in around for part in ("body", "orelse", "finalbody"))
    lines = source.text_between(site.file, (statement.lineno, 0), (line + 1, 0))
    if [statement] in blocks or lines.partition("#")[0].strip() != source.text_between(
        site.file, start_of(statement), end_of(statement)
    ):
        return edits.replace(site, start_of(statement), end_of(statement), "pass")
    return edits.replace(site, (statement.lineno, 0), (line + 1, 0), "")
