"""From sites in running code to the marked spans and edits of a finding."""

import ast
from typing import Any

import torch

from torchsan.findings import Edit, Finding, Label, Rule
from torchsan.probe import source
from torchsan.probe.frames import Site
from torchsan.probe.origins import CPU
from torchsan.probe.scene import Scene


def label(site: Site | None, text: str = "", *, whole_statement: bool = False) -> Label | None:
    if site is None:
        return None
    file, line, code, start, end = source.span_of(site, whole_statement=whole_statement)
    return Label(file, line, text, code, start, end)


def labels(*candidates: Label | None) -> list[Label]:
    return [candidate for candidate in candidates if candidate is not None]


def finding(
    rule: Rule, scene: Scene, message: str, *, cause: Label | None, symptom: str, fix: str, **more: Any
) -> Finding:
    """A finding that shows at the scene's line. That line is also the cause, where no other is known."""
    surfaced = label(scene.site, symptom)
    module = scene.path_of(scene.modules[0]) if scene.modules else None
    return Finding(rule, message, cause or surfaced, fix, symptom=surfaced, module=module, **more)


def rewritten(site: Site | None, node: ast.expr | ast.stmt | None, template: str) -> Edit | None:
    """The site's line with a node replaced. In the template, `{}` stands for the node as it is written."""
    if site is None or node is None or not node.lineno == node.end_lineno == site.line:
        return None
    code = source.line_of(site.file, site.line)
    if code != source.masked_line_of(site.file, site.line):
        return None  # The edit would show a secret, or put a mask in its place.
    start, end = source.column_of(code, node.col_offset), source.column_of(code, node.end_col_offset or 0)
    return Edit(site.line, code, code[:start] + template.replace("{}", code[start:end], 1) + code[end:])


def device_name(index: int) -> str:
    return "the cpu" if index == CPU else f"cuda:{index}"


def where(tensor: torch.Tensor) -> str:
    return device_name(tensor.get_device())


def shape_of(tensor: torch.Tensor) -> str:
    return "nested" if tensor.is_nested else str(list(tensor.shape))


def name_of(tensor: torch.Tensor, scene: Scene) -> str:
    """In the user's own words if the failing line has any for it."""
    name = scene.name_of(tensor)
    for module in scene.modules[:1] if name is None else ():
        owned = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items())
        wanted = tensor if tensor._base is None else tensor._base
        name = next(
            (f"{type(module).__name__}.{key}" for key, value in owned if value is tensor or value is wanted), None
        )
    return f"`{name}`" if name else f"a {str(tensor.dtype).removeprefix('torch.')} {shape_of(tensor)} tensor"
