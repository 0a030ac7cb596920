"""Find the lines of the user's code that make a variable or an attribute."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torchsan.findings import Label
from torchsan.probe.code.frames import USER, Site, live_frames, owner_of, variables_of
from torchsan.tracing.values import line_at

kind_of: Callable[[object], type] = type
"""For the cached functions here: mypy takes some classes to be unhashable."""


def user_variables() -> Iterator[tuple[str, Any, Label]]:
    """Yield the variables of the user's running functions, outermost first, each with the line that first sets it."""
    for frame in reversed(live_frames()):
        if owner_of(frame.f_code.co_filename) is USER:
            for name, value in variables_of(frame).items():
                if not name.startswith("__") and (made := _assignment(name, frame.f_code)):
                    yield name, value, made


@functools.cache
def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(file, str) and owner_of(file) is USER


@functools.cache
def _assignment(
    name: str, code: CodeType, ways: Iterable[str] = ("STORE_FAST", "STORE_NAME", "STORE_DEREF")
) -> Label | None:
    """Return the line of a function that first assigns a variable. Its arguments have none."""
    found = (each for each in dis.get_instructions(code) if each.opname in ways and each.argval == name)
    return next((line_at((Site(code, each.offset),)) for each in found), None)


@functools.cache
def attribute_line(kind: type, name: str) -> Label | None:
    """Return the line of the user's class that first sets an attribute, or registers a buffer of that name."""
    members = (
        inspect.unwrap(each)
        for base in filter(is_users, kind.__mro__)
        for each in vars(base).values()
        if type(each) is FunctionType
    )
    codes = sorted((each.__code__ for each in members), key=lambda code: code.co_name != "__init__")
    lines = (_assignment(name, code, (way,)) for way in ("STORE_ATTR", "LOAD_CONST") for code in codes)
    return next((line for line in lines if line and owner_of(line.file) is USER), None)
