"""Read files that may come from anyone: no links, bounded in size, and checked against a type."""

import dataclasses
import functools
import io
import json
import os
import stat
import typing
from collections.abc import Callable
from enum import StrEnum
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")
MOST_RECORD_BYTES = 16 << 20


class Unreadable(Exception):
    """The directory is not a recording or capsule that this version can read."""


def open_inside(folder: str, name: str) -> io.BufferedReader:
    """Only a plain file that lies directly in the folder."""
    path = os.path.join(folder, name)
    try:
        if os.path.basename(name) != name or not stat.S_ISREG(os.lstat(path).st_mode):
            raise Unreadable(f"{name!r} is not a plain file in {folder}")
        return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot read {name!r} in {folder}: {getattr(error, 'strerror', error)}") from error


def read_record(kind: type[T], folder: str, name: str, *, version: int | None = None) -> T:
    with open_inside(folder, name) as file:
        return parse_record(kind, file.read(MOST_RECORD_BYTES + 1), os.path.join(folder, name), version=version)


def parse_record(kind: type[T], text: bytes, path: str, *, version: int | None = None) -> T:
    if len(text) > MOST_RECORD_BYTES:
        raise Unreadable(f"{path} holds a record of more than {MOST_RECORD_BYTES >> 20} MB")
    try:
        value = json.loads(text)
        if version is not None and (found := value["format"]) != version:
            advice = "; a newer torchsan wrote it" if type(found) is int and found > version else ""
            raise Unreadable(f"{path} has format {found!r:.20}, and this torchsan reads format {version}{advice}")
        record: T = _decoder(kind)(value)  # type: ignore[arg-type]
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise Unreadable(f"{path} is damaged or truncated ({type(error).__name__}: {error!s:.80})") from error
    return record


def encode_record(record: Any) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """A function from JSON to the type, which raises on whatever does not fit.

    A field with a default may be missing, as it is in what an earlier release wrote.
    """
    origin, parts = typing.get_origin(kind), [_decoder(part) for part in typing.get_args(kind)]
    if kind is Any:
        return lambda value: value
    if origin is UnionType:
        return lambda value: None if value is None else parts[0](value)
    if origin is list:
        return lambda value: list(map(parts[0], _exactly(list, value)))
    if origin is dict:
        return lambda value: {key: parts[1](item) for key, item in _exactly(dict, value).items()}
    if origin is tuple:
        return lambda value: tuple(part(item) for part, item in zip(parts, _exactly(list, value), strict=True))
    if issubclass(kind, tuple):
        items = list(map(_decoder, typing.get_type_hints(kind).values()))
        return lambda value: kind(*(items[number](item) for number, item in enumerate(_exactly(list, value))))
    if issubclass(kind, StrEnum):
        return kind  # type: ignore[no-any-return]
    if dataclasses.is_dataclass(kind):
        fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
        make: Any = kind
        return lambda value: make(
            **{name: part(value[name]) for name, part in fields.items() if name in _exactly(dict, value)}
        )
    return functools.partial(_exactly, kind)


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is int and kind is float:
        return float(value)
    if type(value) is not kind or (isinstance(value, int) and abs(value) >= 1 << 64):
        raise TypeError(f"expected {kind.__name__}")
    return value
