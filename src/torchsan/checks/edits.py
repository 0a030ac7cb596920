"""Build the edits that findings suggest.

An edit names only what the run has shown to hold the right value at that line. Each function returns no edit where the
code is not the user's, or where a line to change holds a secret.
"""

import ast
import re
from types import ModuleType

from torchsan.findings import Edit
from torchsan.probe.code import source
from torchsan.probe.code.frames import Owner, Site, owner_of
from torchsan.probe.code.source import Position, end_of, start_of
from torchsan.probe.tensors.origins import Attribute, How, Origin

TAKE_NO_DEVICE = ("Tensor", "from_numpy", "frombuffer")


def replace(site: Site, start: Position, end: Position, text: str) -> list[Edit]:
    numbers = range(start[0], end[0] + 1)
    lines = [source.line_of(site.file, number) for number in numbers]
    has_secret = lines != [source.masked_line_of(site.file, number) for number in numbers]
    if has_secret or owner_of(site.code.co_filename) is not Owner.USER:
        return []
    first, last = source.column_of(lines[0], start[1]), source.column_of(lines[-1], end[1])
    return [Edit(site.file, start[0], first + 1, end[0], last + 1, text, "\n".join(lines))]


def insert(site: Site, at: Position, text: str) -> list[Edit]:
    return replace(site, at, at, text)


def suffixed(site: Site, operand: ast.expr, suffix: str) -> list[Edit]:
    """Add a call such as ".cpu()" to an expression."""
    if isinstance(operand, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return insert(site, end_of(operand), suffix)
    return surrounded(site, operand, "(", f"){suffix}")


def surrounded(site: Site, operand: ast.expr, before: str, after: str) -> list[Edit]:
    return replace(site, start_of(operand), end_of(operand), before + text_of(site, operand) + after)


def text_of(site: Site, node: ast.expr) -> str:
    return source.text_between(site.file, start_of(node), end_of(node))


def with_keyword(site: Site, call: ast.Call, name: str, value: str) -> list[Edit]:
    """Give a call a keyword argument, in the place of a constant one."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if given := keywords.get(name):
        return replace(site, start_of(given), end_of(given), value) if isinstance(given, ast.Constant) else []
    if not (ends := [*map(end_of, [*call.args, *keywords.values()])]):
        return insert(site, (end_of(call)[0], end_of(call)[1] - 1), f"{name}={value}")
    if None in keywords or max(ends) == end_of(call):  # `**options` may hold it. A lone generator shares the brackets.
        return []
    return insert(site, _after_brackets(site, max(ends), end_of(call)), f", {name}={value}")


def before_statement(site: Site, statement: ast.stmt, text: str) -> list[Edit]:
    """Put a statement on a line of its own, before another of the site's file."""
    indent = source.text_between(site.file, (statement.lineno, 0), start_of(statement))
    return [] if indent.strip() else insert(site, start_of(statement), f"{text}\n{indent}")


def after_statement(site: Site, statement: ast.stmt, text: str) -> list[Edit]:
    indent = source.text_between(site.file, (statement.lineno, 0), start_of(statement))
    line = end_of(statement)[0]
    end = line, len(source.line_of(site.file, line).encode(errors="surrogateescape"))
    return [] if indent.strip() else insert(site, end, f"\n{indent}{text}")


def imported_as(module: ModuleType, site: Site) -> str | None:
    """Return the name by which the site's file knows a module such as `torch.nn`, if it imports it or its package."""
    names = {}
    for node in source.tree_of(site.file).body:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                names[f"{node.module}.{alias.name}"] = alias.asname or alias.name
            else:
                package = alias.name if alias.asname else alias.name.partition(".")[0]
                names[package] = alias.asname or package
    package, dot, rest = module.__name__.partition(".")
    return names.get(module.__name__) or (names[package] + dot + rest if package in names else None)


def before_attribute(site: Site, lookup: ast.Attribute, text: str) -> list[Edit]:
    """Turn `a.b` into `a<text>.b`, however `a` is bracketed or broken into lines."""
    return insert(site, _start_of_name(lookup), f"{text.removeprefix('.')}.")


def with_device(origin: Origin, device: str | None) -> list[Edit]:
    """Make the factory call that created a tensor put it on this device."""
    site = origin.site
    call = source.call_at(site) if site and origin.is_direct and origin.how is How.CREATED else None
    if site is None or call is None or device is None or origin.names_device:
        return []
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    # In `list(map(torch.tensor, rows))`, the call that is written is not the factory that ran.
    if not (source.called_name(call) or "").endswith(origin.function) or "out" in keywords:
        return []
    # A generator draws on its own device only.
    takes_device = origin.function not in TAKE_NO_DEVICE and "generator" not in keywords
    edits = with_keyword(site, call, "device", device) if takes_device or "device" in keywords else []
    return edits if edits or keywords.keys() & {"device", "requires_grad"} else suffixed(site, call, f".to({device})")


def loading_to_cpu(site: Site | None) -> list[Edit]:
    """Give a call of `torch.load` its `map_location`. `load_state_dict` then copies to wherever the weights are."""
    call = source.call_at(site) if site else None
    is_plain_load = call and source.called_name(call) == "load" and len(call.args) == 1
    return with_keyword(site, call, "map_location", '"cpu"') if site and call and is_plain_load else []


def as_buffer(attribute: Attribute) -> list[Edit]:
    """Turn the assignment of a plain attribute into `register_buffer`, which refuses a name that is taken."""
    site = attribute.site
    match statement := source.enclosing(site, ast.stmt):
        case ast.Assign(targets=[ast.Attribute() as target]):
            left: ast.expr = target
        case ast.AnnAssign(target=ast.Attribute() as target):
            left = statement.annotation
        case _:
            return []
    value = re.fullmatch(r"(?s)\s*=\s*(.*)", source.text_between(site.file, end_of(left), end_of(statement)))
    if not value or not attribute.is_new or target.attr != attribute.name or hasattr(attribute.owner, attribute.name):
        return []
    call = f'register_buffer("{attribute.name}", {value[1]}, persistent=False)'
    return replace(site, _start_of_name(target), end_of(statement), call)


def _start_of_name(lookup: ast.Attribute) -> Position:
    line, end = end_of(lookup)
    return line, end - len(lookup.attr.encode())


def _after_brackets(site: Site, argument_end: Position, call_end: Position) -> Position:
    """Find the end of a call's last argument as it is written. Its node leaves out the brackets around it."""
    line, offset = end = argument_end
    for text in source.text_between(site.file, argument_end, call_end)[:-1].split("\n"):
        if closed := text.partition("#")[0].rfind(")") + 1:
            end = line, offset + closed
        line, offset = line + 1, 0
    return end
