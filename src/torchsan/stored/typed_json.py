"""Turn stored JSON into typed records. Only the supervisor's side imports this: a watched process may lack msgspec."""

from typing import TypeVar

import msgspec

from torchsan.stored.files import Unreadable, load_json, open_stored

T = TypeVar("T")
MOST_RECORD_BYTES = 16 << 20


def parse(kind: type[T], value: object) -> T:
    """Convert decoded JSON, or raise ValueError. Unknown fields are skipped, and one with a default may be missing."""
    return msgspec.convert(value, kind)


def read_record(kind: type[T], path: str, *, version: int | None = None) -> T:
    with open_stored(path, MOST_RECORD_BYTES) as file:
        return parse_record(kind, file.read(MOST_RECORD_BYTES + 1), path, version=version)


def parse_record(kind: type[T], text: bytes, path: str, *, version: int | None = None) -> T:
    """Decode a record from the file at `path`, or raise Unreadable. Its `format` must be `version`, if one is given."""
    if len(text) > MOST_RECORD_BYTES:
        raise Unreadable(f"{path} holds a record of more than {MOST_RECORD_BYTES >> 20} MB")
    try:
        value = load_json(text)
        if version is not None and (found := value["format"]) != version:
            advice = "; a newer torchsan wrote it" if type(found) is int and found > version else ""
            raise Unreadable(f"{path} has format {found!r:.20}, and this torchsan reads format {version}{advice}")
        return parse(kind, value)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise Unreadable(f"{path} is damaged or truncated ({type(error).__name__}: {error!s:.80})") from error
