"""Read from the script's source what it does about a NaN that it has seen. This runs only once there is one."""

import ast
import re
from collections.abc import Iterable

from torchsan.probe.code import source
from torchsan.probe.code.frames import Site
from torchsan.probe.code.handlers import ENDINGS

TESTS = re.compile(r"is_?(nan|inf|finite)|^nan_to_num|^nan(mean|sum|median)$")
ABOUT_NAN = re.compile(
    r"\b(nans?|infs?|infinit[ey]|(non-?)?finite|diverged?)\b|between 0 and 1|device-side|^linalg\.", re.I
)


def stops_for_nan(stack: Iterable[Site]) -> bool:
    """Whether one of these functions tests for NaN, and then raises, exits or leaves its loop."""
    return any(_is_stopping_test(node) for site in stack for node in ast.walk(_function_around(site)))


def handles_nan(stack: Iterable[Site]) -> bool:
    return any(_has_test(_function_around(site)) for site in stack)


def stopping_test_at(site: Site | None) -> ast.AST | None:
    """Return the stopping test for NaN that the instruction is part of, or that has led to it."""
    nodes = source.nodes_around(site) if site else ()
    return next(
        (node.test for node in nodes if isinstance(node, ast.If | ast.Assert) and _is_stopping_test(node)), None
    )


def _is_stopping_test(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return _has_test(node.test)
    return isinstance(node, ast.If) and _has_test(node.test) and any(map(_stops, ast.walk(node)))


def _stops(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Call) and source.called_name(node) in ENDINGS
    return is_exit or isinstance(node, ast.Raise | ast.Break)


def _has_test(tree: ast.AST) -> bool:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and TESTS.search(source.called_name(node) or ""):
            return True
        if isinstance(node, ast.Compare) and ast.dump(node.left) == ast.dump(node.comparators[0]):  # x != x
            return True
    return False


def _function_around(site: Site) -> ast.AST:
    """Return the function around the site, or at the top level the outermost statement."""
    nodes = source.nodes_around(site)
    return source.enclosing(site, ast.FunctionDef) or (nodes[-1] if nodes else ast.Pass())
