"""From stored JSON back to dataclasses. A stored run may be damaged, so each value's type is checked."""

import functools
import math
from dataclasses import is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
_fields_of = functools.cache(get_type_hints)


def parse(kind: type[T], value: object) -> T:
    """Raises TypeError or ValueError. Fields that a later version has added are passed over."""
    parsed: T = _parse(kind, value)
    return parsed


def _parse(kind: Any, value: Any) -> Any:
    if get_origin(kind) is UnionType:
        (kind,) = set(get_args(kind)) - {NoneType}
        is_absent = value is None or (isinstance(value, float) and not math.isfinite(value))
        return None if is_absent else _parse(kind, value)
    if get_origin(kind) is list and isinstance(value, list):
        return [_parse(get_args(kind)[0], item) for item in value]
    if type(value) is kind:
        return value
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        fields = _fields_of(kind)
        return kind(**{name: _parse(fields[name], item) for name, item in value.items() if name in fields})
    if (kind, type(value)) == (float, int) or (isinstance(kind, type) and issubclass(kind, Enum)):
        return kind(value)
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, but got {type(value).__name__}")
