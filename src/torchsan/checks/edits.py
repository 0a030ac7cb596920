"""Build the edits that findings suggest.

An edit names only what the run has shown to hold the right value at that line. Each function returns no edit where the
code is not the user's, or where a line to change holds a secret.
"""

import ast
import re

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
    if given := keywords.get("device"):
        return replace(site, start_of(given), end_of(given), device) if isinstance(given, ast.Constant) else []
    last = max(map(end_of, [*call.args, *keywords.values()]), default=end_of(call))
    # A generator draws on its own device only, and `**options` may hold one, or a `device`.
    if origin.function in TAKE_NO_DEVICE or last == end_of(call) or keywords.keys() & {"generator", None}:
        return [] if "requires_grad" in keywords else insert(site, end_of(call), f".to({device})")
    return insert(site, _after_brackets(site, last, end_of(call)), f", device={device}")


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
