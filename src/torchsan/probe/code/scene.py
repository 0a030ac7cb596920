"""The frames that were running when something happened, and what can be read from them."""

import ast
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Self, TypeVar

import torch
from torch import nn

from torchsan.compat.internals import CHILDREN_KEY
from torchsan.probe.code import source
from torchsan.probe.code.frames import (
    Owner,
    Site,
    Stack,
    best_sites,
    live_frames,
    locals_of,
    outward,
    owner_of,
    variables_of,
    worked_for,
)
from torchsan.probe.code.module_paths import describe_module, paths_in
from torchsan.probe.values import tensors_in

T = TypeVar("T")


class Scene:
    def __init__(self, frames: list[tuple[FrameType, int]]) -> None:
        """Take each frame with its instruction, innermost first."""
        self.frames = [(frame, Site(frame.f_code, at)) for frame, at in frames if _owner(frame) is not Owner.TORCHSAN]

    @classmethod
    def here(cls) -> Self:
        return cls([(frame, frame.f_lasti) for frame in live_frames()])

    @classmethod
    def of(cls, error: BaseException) -> Self:
        unwound, entry = [], error.__traceback__
        while entry is not None:
            unwound.append((entry.tb_frame, entry.tb_lasti))
            entry = entry.tb_next
        callers = list(outward(unwound[0][0].f_back)) if unwound else []
        callers += worked_for([*(frame for frame, _ in unwound), *callers])
        return cls([*reversed(unwound), *((frame, frame.f_lasti) for frame in callers)])

    @functools.cached_property
    def stack(self) -> Stack:
        return best_sites(site for _, site in self.frames)

    @property
    def site(self) -> Site | None:
        return self.stack[0] if self.stack else None

    @functools.cached_property
    def library_frames(self) -> list[tuple[FrameType, Site]]:
        """The frames of the libraries, other than torch, that the user's innermost line has called."""
        inner = itertools.takewhile(lambda each: each[1] != self.site, self.frames)
        return [(frame, site) for frame, site in inner if _owner(frame) is Owner.LIBRARY]

    @property
    def is_at_debugger_prompt(self) -> bool:
        return any(site.code.co_qualname == "Pdb.onecmd" for _, site in self.frames)

    def frame_running(self, code: CodeType) -> FrameType | None:
        return next((frame for frame, site in self.frames if site.code is code), None)

    def selves(self, kind: type[T]) -> list[T]:
        """The objects of a class whose methods are running, innermost first."""
        found: Iterator[Any] = (_self_of(frame) for frame, _ in self.frames)
        return list({id(value): value for value in found if issubclass(type(value), kind)}.values())

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        return [module for module in self.selves(nn.Module) if CHILDREN_KEY in vars(module)]

    def path_of(self, module: nn.Module) -> str:
        """Describe a module by its path in the outermost running module that holds it."""
        paths = (path for root in reversed(self.modules) for path, each in paths_in(root) if each is module)
        return describe_module(module, next(filter(None, paths), ""))

    @property
    def module_path(self) -> str | None:
        """The innermost running module, as `path_of` describes it."""
        return self.path_of(self.modules[0]) if self.modules else None

    def named_values(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each thing that the user's innermost statement reads."""
        if self.site and (frame := self.frame_running(self.site.code)):
            yield from _read_at(self.site, frame)

    def name_of(self, value: object) -> str | None:
        return next((name for name, held in self.named_values() if held is value), None)

    def name_in_scope(self, value: object) -> str | None:
        """Return a name, or an attribute of `self`, by which the user's innermost line could read the value."""
        if not self.site or not (frame := self.frame_running(self.site.code)):
            return None
        variables = variables_of(frame)
        own = {f"self.{name}": held for name, held in getattr(variables.get("self"), "__dict__", {}).items()}
        hidden = (*self.site.code.co_varnames, *self.site.code.co_cellvars)
        shared = {name: held for name, held in frame.f_globals.items() if name not in hidden}
        return next((name for name, held in {**variables, **own, **shared}.items() if held is value), None)

    def definitions_of(self, value: object) -> Iterator[tuple[str, ast.expr]]:
        """Yield each call, with its file, whose result the user's running code assigned to a name that holds this."""
        for frame, site in (each for each in self.frames if each[1] in self.stack):
            scopes, tree = (locals_of(frame), frame.f_globals), source.tree_of(site.file)
            nearby = _assignments_in(source.enclosing(site, ast.FunctionDef) or tree)
            for node in *(each for each in nearby if each.lineno < site.line), *_assignments_in(tree):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names = (name for target in targets for name in getattr(target, "elts", [target]))
                if isinstance(node.value, ast.Call) and any(source.value_in(name, scopes) is value for name in names):
                    yield site.file, node.value

    def call_of(self, module: nn.Module) -> Site | None:
        """Return the user's line that called a running module."""
        outer = itertools.takewhile(lambda each: _self_of(each[0]) is not module, reversed(self.frames))
        return next((site for _, site in reversed(list(outer)) if site in self.stack), None)

    def tensors(self) -> list[torch.Tensor]:
        """The tensors at hand where an error was raised: the library's locals, or what the user's line reads."""
        values: list[Any] = []
        for frame, site in self.frames:
            if site == self.site:
                break
            values += (*variables_of(frame).values(), *(value for _, value in _read_at(site, frame)))
        values += (value for _, value in self.named_values())
        return tensors_in(values)


def _read_at(site: Site, frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield the names and values that the site's statement reads, nearest to the instruction first."""
    for node in source.nodes_around(site):
        yield from source.values_in(node, frame)
        if isinstance(node, ast.stmt) or hasattr(node, "generators"):
            return


def _assignments_in(scope: ast.AST) -> list[ast.Assign | ast.AnnAssign]:
    """The last comes first."""
    found = (node for node in ast.walk(scope) if isinstance(node, ast.Assign | ast.AnnAssign))
    return sorted(found, key=lambda node: -node.lineno)


def _owner(frame: FrameType) -> Owner:
    is_ours = str(frame.f_globals.get("__name__")).startswith("torchsan.probe.")  # An event's `__init__` has no file.
    return Owner.TORCHSAN if is_ours else owner_of(frame.f_code.co_filename)


def _self_of(frame: FrameType) -> Any:
    has_self = "self" in frame.f_code.co_varnames or "self" in frame.f_code.co_freevars
    return variables_of(frame).get("self") if has_self else None
