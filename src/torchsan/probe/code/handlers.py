"""Tell whether the script would catch an error and go on. If so, `--keep-going` must still raise it."""

import ast
import contextlib
from itertools import pairwise
from types import FrameType

from torchsan.probe.code import source
from torchsan.probe.code.frames import Owner, Site, owner_of
from torchsan.probe.code.scene import Scene

ENDINGS = ("exit", "_exit", "quit")


def would_be_handled(error: BaseException, scene: Scene) -> bool:
    return any(_is_handled_in(frame, site, error) for frame, site in scene.frames)


def _is_handled_in(frame: FrameType, site: Site, error: BaseException) -> bool:
    if not site.code.co_exceptiontable:
        return False
    # Libraries catch everything in order to pass it on, from a thread or a worker. Not so as they are imported.
    takes_catch_all = owner_of(site.code.co_filename) is Owner.USER or (
        isinstance(error, ImportError) and site.code.co_name == "<module>"
    )
    nodes = source.nodes_around(site)
    for inner, node in pairwise(nodes):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            break
        for caught in _caught_by(node, error) if inner in _body(node) else ():
            kind = Exception if caught is None else source.value_of(caught, frame)
            is_specific = kind not in (Exception, BaseException)
            with contextlib.suppress(TypeError):
                if isinstance(error, kind) and (takes_catch_all or is_specific):
                    return True
    return False


def _body(node: ast.AST) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.Try | ast.With) else []


def _caught_by(node: ast.AST, error: BaseException) -> list[ast.expr | None]:
    if isinstance(node, ast.With):
        calls = (item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call))
        catchers = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
        return [kind for call in calls if source.called_name(call) in catchers for kind in call.args]
    kinds = [handler.type for handler in getattr(node, "handlers", ()) if not _gives_up(handler.body, str(error))]
    return [one for kind in kinds for one in (kind.elts if isinstance(kind, ast.Tuple) else [kind])]


def _gives_up(block: list[ast.stmt], text: str) -> bool:
    """Whether an `except` block ends by raising or exiting for the error with this text."""
    for position, statement in enumerate(block):
        if isinstance(statement, ast.If) and (holds := _holds(statement.test, text)) is not None:
            return _gives_up([*(statement.body if holds else statement.orelse), *block[position + 1 :]], text)
        if any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(statement)):
            return False
        call = statement.value if isinstance(statement, ast.Expr) else None
        if isinstance(statement, ast.Raise) or (isinstance(call, ast.Call) and source.called_name(call) in ENDINGS):
            return True
    return False


def _holds(test: ast.expr, text: str) -> bool | None:
    """Evaluate a test such as `"out of memory" in str(error)`. Return None for any other kind of test."""
    match test:
        case ast.Compare(left=ast.Constant(value=str(part)), ops=[ast.In() | ast.NotIn() as operator]):
            return (part.lower() in text.lower()) == isinstance(operator, ast.In)
    return None
