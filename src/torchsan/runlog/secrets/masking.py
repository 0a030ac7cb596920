"""Mask an error's text, a source file, or a whole record."""

import dataclasses
import linecache
import shlex
from collections.abc import Sequence
from typing import Any, TypeVar

from torchsan.runlog.secrets.commands import HIDDEN, command_secrets, command_without_secrets
from torchsan.runlog.secrets.known import KnownValues, known_values, reads_like_name, worth_masking
from torchsan.runlog.secrets.literals import mask_source

T = TypeVar("T")
MOST_FROM_SOURCE = 256
TEXT_FIELDS = ("message", "fix", "text", "notes", "headline", "module", "subject", "remedy", "remarks", "what")

_masked_files: dict[str, tuple[list[str], KnownValues, list[str]]] = {}
_from_source: set[str] = set()
"""What has been masked in source files, and may turn up in a message."""


def without_secrets(text: str) -> str:
    """Mask an error's text, which may quote anything."""
    known = known_values()
    return known.mask(text, [*known.in_errors, *_from_source])


def lines_without_secrets(file: str) -> list[str]:
    """Mask a source file's lines together, since a literal may stand lines away from its name."""
    lines, known = linecache.getlines(file), known_values()
    cached = _masked_files.get(file)
    if cached is None or cached[0] is not lines or cached[1] != known:
        source, values = mask_source("".join(lines), known.spans_in)
        recurring = sorted(value for value in values if len(value) >= 6 and HIDDEN not in value)
        _from_source.update(recurring[: max(MOST_FROM_SOURCE - len(_from_source), 0)])
        masked, position = [], 0
        for line in lines:
            masked.append(source[position : (position := position + len(line))])
        cached = _masked_files[file] = lines, known, masked
    return cached[2]


def record_without_secrets(record: T, command: Sequence[str] = ()) -> T:
    """Mask an event's data or a verdict, with all that is inside it. `command` is that of a stored run."""
    known = known_values()
    recurring = list(KnownValues.of(worth_masking(command_secrets(command).items())).everywhere)
    # A finding may need the word. As a literal, it can only be quoting the source.
    recurring += [repr(value) if value.isalpha() and reads_like_name(value) else value for value in tuple(_from_source)]

    def masked(name: str, value: Any) -> Any:
        if isinstance(value, str):
            if name in ("source", "replacement"):
                return mask_source(value, known.spans_in)[0]
            if name == "command":
                return shlex.join(command_without_secrets(shlex.split(value)))
            return known.mask(value, recurring) if name in TEXT_FIELDS else value
        if isinstance(value, list):
            items = [masked(name, item) for item in value]
            return [] if name == "edits" and items != value else items  # With a mask in one, they would be no fix.
        is_object = dataclasses.is_dataclass(value) and name != "rule"
        if not (is_object or isinstance(value, dict)):
            return value
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init} if is_object else value
        fields = {key: masked(key, item) for key, item in fields.items()}
        return dataclasses.replace(value, **fields) if is_object else fields

    result: T = masked("", record)
    return result
