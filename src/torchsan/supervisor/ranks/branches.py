"""The statements that can have kept one rank from a line that another reached."""

import ast
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from torchsan.findings import Label
from torchsan.runlog.secrets.literals import IN_CODE, IN_STRING

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)
PURE = ("len", "range", "enumerate", "int", "min", "max", "zip")
ALIKE = ("is_available", "is_initialized", "get_world_size")
"""What torch answers in the same way on all ranks."""

# How likely a condition is to differ between ranks.
UNIFORM, SETTING, VARIABLE = 0, 10, 20


@dataclass(frozen=True)
class Branch:
    label: Label
    kind: str
    """`if`, `loop`, `except`, or the exit that it guards: `continue`, `break`, `return`, `raise`."""
    score: int


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[list[str], ast.Module]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return source.split("\n"), ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [], ast.Module([], [])


def branches_before(source: str, reached: Label, elsewhere: int | None, last_shared: int | None) -> Iterator[Branch]:
    """Find the branches in the function of `reached`. The other rank went to line `elsewhere` after `last_shared`."""
    lines, tree = _parsed(source)
    if not any(_is_same(line, reached.source) for line in lines[reached.line - 1 : reached.line]):
        return  # The file was not kept, or was edited while the job ran.
    nesting = _nesting(tree.body, reached.line)
    start = max((depth + 1 for depth, (_, node) in enumerate(nesting) if isinstance(node, FUNCTIONS)), default=0)
    scope = nesting[start - 1][1] if start else tree
    passed = last_shared if last_shared is not None and last_shared < reached.line else 0

    def branch(node: ast.stmt | ast.ExceptHandler, kind: str, score: int) -> Branch:
        text = lines[node.lineno - 1]
        return Branch(
            Label(reached.file, node.lineno, "", text, len(text) - len(text.lstrip()), len(text)), kind, score
        )

    def exits(statements: list[ast.stmt], loop: ast.stmt | None) -> Iterator[Branch]:
        for guard, kind in (way for statement in statements for way in _exits(statement, None)):
            # `continue` leaves the other rank in the loop, and `break` does not.
            is_in_loop = loop is not None and _has([loop], elsewhere)
            fit = 1 if kind not in ("continue", "break") or (kind == "continue") == is_in_loop else -2
            if isinstance(guard, ast.If):
                yield branch(guard, kind, _variability(guard.test, scope, tree) + fit)
            else:
                yield branch(guard, "except", VARIABLE - 2 + fit)

    loop = None
    for depth, (block, node) in enumerate(nesting[start:], start):
        yield from exits([statement for statement in block[: block.index(node)] if _last(statement) >= passed], loop)
        if isinstance(node, LOOPS) and last_shared is not None and not passed and _has(node.body, last_shared):
            # This rank has gone round the loop since, past the rest of its body.
            rest = [statement for statement in node.body if _last(statement) >= last_shared]
            yield from (found for found in exits(rest, node) if found.kind != "continue")
        inner = nesting[depth + 1][0] if depth + 1 < len(nesting) else None
        loop = node if isinstance(node, LOOPS) else loop
        if inner is None:
            continue
        if (
            isinstance(node, ast.If)
            and not _has(inner, elsewhere)
            and not (_has(inner, last_shared) and (passed or loop is None))
        ):
            yield branch(node, "if", _variability(node.test, scope, tree))
        elif isinstance(node, LOOPS) and not _has([node], elsewhere):
            score = _variability(node.iter if isinstance(node, ast.For) else node.test, scope, tree)
            yield branch(node, "loop", score - (5 if _has(inner, last_shared) else 8))
        elif isinstance(node, ast.Try):
            for handler in node.handlers:
                if inner is handler.body or (
                    inner is not node.finalbody and not isinstance(handler.body[-1], ast.Raise)
                ):
                    yield branch(handler, "except", VARIABLE if inner is handler.body else VARIABLE - 3)


def _is_same(line: str, other: str) -> bool:
    """Compare lines apart from their masks, since two ranks may know of different secrets."""
    pairs = zip(line, other, strict=False)
    return len(line) == len(other) and all(a == b or {a, b} & {IN_CODE, IN_STRING} for a, b in pairs)


def _last(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def _has(block: list[ast.stmt], line: int | None) -> bool:
    return line is not None and bool(block) and block[0].lineno <= line <= _last(block[-1])


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [*(getattr(node, name, []) for name in ("body", "orelse", "finalbody")), *(part.body for part in parts)]


def _nesting(block: list[ast.stmt], line: int) -> list[tuple[list[ast.stmt], ast.stmt]]:
    """Each statement around a line, with the block that it stands in, outermost first."""
    for node in block:
        if _has([node], line):
            inner = next((inner for inner in _blocks(node) if _has(inner, line)), [])
            return [(block, node), *_nesting(inner, line)]
    return []


def _exits(
    node: ast.stmt, guard: ast.If | ast.ExceptHandler | None, in_loop: bool = False
) -> Iterator[tuple[ast.If | ast.ExceptHandler, str]]:
    """Each way out of a statement, with each condition on that way."""
    kind = {ast.Continue: "continue", ast.Break: "break", ast.Return: "return", ast.Raise: "raise"}.get(type(node))
    if (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and ast.unparse(node.value.func).endswith("exit")
    ):
        kind = "return"
    if kind and guard and not (in_loop and kind in ("continue", "break")):
        yield guard, kind
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return
    handlers = {id(handler.body): handler for handler in getattr(node, "handlers", ())}
    for block in _blocks(node):
        own = node if isinstance(node, ast.If) else handlers.get(id(block), guard)
        for statement in block:
            for inner_guard, inner_kind in _exits(statement, own, in_loop or isinstance(node, LOOPS)):
                yield inner_guard, inner_kind
                if own is not None and own is not inner_guard:
                    yield own, inner_kind


def _variability(node: ast.AST, scope: ast.AST, tree: ast.Module, seen: frozenset[str] = frozenset()) -> int:
    """Score how likely an expression is to differ between ranks: constants and counters never, calls the most."""
    if isinstance(node, ast.Call):
        name, within, inputs = ast.unparse(node.func), scope, list[ast.AST](node.args)
        if helper := next((each for each in tree.body if isinstance(each, FUNCTIONS) and each.name == name), None):
            deciding = (each for each in _nodes_in(helper) if isinstance(each, ast.If | ast.Return))
            within, inputs = helper, [part for each in deciding for part in ast.iter_child_nodes(each)]
        if name in seen or not (helper or name in PURE or name.rpartition(".")[2] in ALIKE):
            return VARIABLE
        seen |= {name} if helper else set()
        least = SETTING - 5 if helper else UNIFORM  # A helper may read a global that another function sets.
        return max([least, *(_variability(each, within, tree, seen) for each in inputs)])
    if isinstance(node, ast.Attribute | ast.Subscript):
        text = ast.unparse(node)
        return UNIFORM if text == "sys.argv" else VARIABLE if text.startswith("os.environ") else SETTING
    if isinstance(node, ast.Name):
        if node.id in seen or node.id == "__name__":
            return UNIFORM
        values = list(_values_of(node.id, scope)) or list(_values_of(node.id, tree))
        return max(
            (VARIABLE if v is None else _variability(v, scope, tree, seen | {node.id}) for v in values),
            default=VARIABLE,
        )
    score = max((_variability(child, scope, tree, seen) for child in ast.iter_child_nodes(node)), default=UNIFORM)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):  # Mostly a period, as in `step % 100 == 0`.
        return min(score, SETTING + 2)
    # A setting that is compared with a particular number picks out a rank more often than a flag does.
    picks = isinstance(node, ast.Compare) and isinstance(node.left, ast.Attribute | ast.Subscript) and score == SETTING
    return score + 6 * picks


def _values_of(name: str, scope: ast.AST) -> Iterator[ast.AST | None]:
    """What a name is assigned in a scope. None stands for what the caller passes."""
    for node in _nodes_in(scope):
        if isinstance(node, ast.arg) and node.arg == name:
            yield None
        elif isinstance(node, ast.For) and _binds(node.target, name):
            is_counter = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) in ("range", "enumerate")
            first = node.target.elts[0] if isinstance(node.target, ast.Tuple) else node.target
            yield ast.Constant(0) if is_counter and _binds(first, name) else None
        elif (isinstance(node, ast.Assign) and any(_binds(target, name) for target in node.targets)) or (
            isinstance(node, ast.AugAssign | ast.AnnAssign) and _binds(node.target, name)
        ):
            yield node.value


def _nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from _nodes_in(node)


def _binds(target: ast.expr, name: str) -> bool:
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in ast.walk(target)
    )
