"""Build the edits that mend autograd's errors."""

import ast

from torchsan.checks import edits
from torchsan.findings import Edit
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, Stack
from torchsan.probe.code.source import end_of, start_of

SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
ALSO_OUT_OF_PLACE = "add sub mul div pow clamp clamp_min clamp_max clip relu sigmoid tanh exp masked_fill scatter"


def with_value(site: Site, keyword: str, value: str) -> list[Edit]:
    """Change a keyword argument that the call at the site has."""
    call = source.call_at(site)
    given = next((each.value for each in call.keywords if each.arg == keyword), None) if call else None
    return edits.replace(site, start_of(given), end_of(given), value) if given else []


def renamed(site: Site, call: ast.expr | None, old: str, new: str) -> list[Edit]:
    """Turn `a.old(...)` into `a.new(...)`."""
    if not isinstance(call, ast.Call) or getattr(call.func, "attr", None) != old:
        return []
    line, end = end_of(call.func)
    return edits.replace(site, (line, end - len(old)), (line, end), new)


def out_of_place(site: Site, *, may_clone: bool = True) -> list[Edit]:
    """Make a write leave the old tensor as it is. A part of a function's argument may be meant to change."""
    call, statement, code = source.call_at(site), source.enclosing(site, ast.stmt), site.code
    match call or statement:
        case ast.Call(args=[*_, ast.Constant(value=True) as flag]):
            return edits.replace(site, start_of(flag), end_of(flag), "False")
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name[:-1] in ALSO_OUT_OF_PLACE.split():
            edit = renamed(site, call, name, name[:-1])
            if not isinstance(statement, ast.Expr):
                return edit
            is_variable = statement.value is call and isinstance(owner, ast.Name) and owner.id != "torch"
            return [*edits.insert(site, start_of(statement), f"{ast.unparse(owner)} = "), *edit] if is_variable else []
        case ast.AugAssign(target=ast.Name(name), op=sign, value=value) as whole if type(sign) in SIGNS:
            text = edits.text_of(site, value)
            text = text if isinstance(value, ast.Name | ast.Attribute | ast.Call | ast.Constant) else f"({text})"
            return edits.replace(site, start_of(whole), end_of(whole), f"{name} = {name} {SIGNS[type(sign)]} {text}")
        case (ast.Assign([ast.Subscript(ast.Name(name))]) | ast.AugAssign(ast.Subscript(ast.Name(name)))) as whole:
            own = code.co_varnames[0 if code.co_name == "forward" else code.co_argcount :]
            is_own = name in own or code.co_name == "<module>"
            return edits.before_statement(site, whole, f"{name} = {name}.clone()") if may_clone and is_own else []
    return with_value(site, "inplace", "False")


def computed_again(saved: Stack, failed: Stack) -> list[Edit]:
    """Repeat the statement that computed a loss, just before the one that differentiates it."""
    for early, late in ((early, late) for early in saved for late in failed if early.code is late.code):
        match source.enclosing(early, ast.stmt), source.enclosing(late, ast.stmt):
            case ast.Assign([ast.Name(loss)], value), ast.Expr() as backward:
                reads = [{getattr(node, "id", None) for node in ast.walk(code)} for code in (value, backward)]
                if loss in reads[1] - reads[0] and early.line < late.line:
                    return edits.before_statement(late, backward, f"{loss} = {edits.text_of(early, value)}")
    return []
