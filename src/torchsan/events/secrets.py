"""Keep secrets out of all that is stored or shown: commands, source, errors and findings. See docs/sharing.md."""

import dataclasses
import functools
import json
import linecache
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torchsan.events.commands import HIDDEN, CommandFilter, is_harmless
from torchsan.events.literals import mask_source
from torchsan.events.secret_names import Secrecy, is_plain, secrecy_of
from torchsan.events.tokens import Span, secrets_in

T = TypeVar("T")
HANDED_ON = "TORCHSAN_SECRET_VALUES"
MOST_HANDED_ON_BYTES = 16 << 10
MOST_FROM_SOURCE = 256
SECRET_VARIABLE = r"(?i)(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|APIKEY|KEY|AUTH)(?:$|_)"
URL_PASSWORD = r"://[^\s/:@]{0,128}+:([^\s/@]{6,128}+)@"
TEXT_FIELDS = ("message", "fix", "text", "notes", "headline", "module", "subject", "remedy", "remarks", "what")
CLASS_NAME = r"(?:[A-Z]{1,5}+[a-z]++\d{0,3}+|[A-Z]{1,4}+\d{1,3}+)++[A-Z]{0,3}"

_masked_files: dict[str, tuple[list[str], "KnownValues", list[str]]] = {}
_from_source: set[str] = set()
"""What has been masked in source files, and may turn up in a message."""


class KnownValues(NamedTuple):
    """The values that are masked wherever they recur."""

    everywhere: frozenset[str]
    in_errors: frozenset[str]
    """Those that read like a name, as `resnet50` does. A finding needs such words, and an error may quote anything."""

    def spans_in(self, text: str) -> Iterator[Span]:
        return _occurrences(self.everywhere, text)

    def mask(self, text: str, also: Iterable[str] = ()) -> str:
        """Each word of a secret becomes one mask, so the text keeps its lines and its number of words."""
        pieces: list[str] = []
        position = 0
        for start, end in sorted([*self.spans_in(text), *_occurrences(also, text), *secrets_in(text)]):
            if start > position or not pieces:
                pieces += [text[position:start], re.sub(r"\S+", HIDDEN, text[start:end])]
            position = max(position, end)
        return "".join([*pieces, text[position:]])


def known_values() -> KnownValues:
    """From this process's variables and arguments, and from what the supervisor has handed on."""
    return _known_values(tuple(os.environ.items()), tuple(map(str, getattr(sys, "argv", ())[1:])))


def without_secrets(text: str) -> str:
    """For an error's text."""
    known = known_values()
    return known.mask(text, [*known.in_errors, *_from_source])


def command_without_secrets(words: Sequence[str]) -> list[str]:
    return CommandFilter().command(words)


def lines_without_secrets(file: str) -> list[str]:
    """A source file's lines. They are masked together, since a literal may stand lines away from its name."""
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
    """For an event's data or a verdict, with all that is inside it. `command` is that of a stored run."""
    known = known_values()
    given = _worth_masking(command_secrets(command).items())
    recurring = [value for value, secrecy in given if secrecy is Secrecy.SURE or not _is_name(value)]
    # A finding may need the word. As a literal, it can only be quoting the source.
    recurring += [repr(value) if value.isalpha() and _is_name(value) else value for value in tuple(_from_source)]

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


def handed_on(hidden: Mapping[str, Secrecy]) -> dict[str, str]:
    """The variable that tells a command's processes what was masked in it, so that they mask it too."""
    values, size = {}, 0
    found = [*_inherited(os.environ), *_worth_masking(hidden.items())]
    for value, secrecy in sorted(found, key=lambda pair: (-pair[1], len(pair[0]))):
        if value not in values and (size := size + len(json.dumps(value)) + 5) < MOST_HANDED_ON_BYTES:
            values[value] = secrecy
    return {HANDED_ON: json.dumps(values)} if values else {}


def command_secrets(words: Sequence[str]) -> dict[str, Secrecy]:
    """What `command_without_secrets` masks."""
    masks = CommandFilter()
    masks.command(words)
    return masks.hidden


@functools.lru_cache(maxsize=1)
def _known_values(variables: tuple[tuple[str, str], ...], arguments: tuple[str, ...]) -> KnownValues:
    given = list(command_secrets(["python", *arguments]).items())
    for name, value in variables:
        if name not in (HANDED_ON, "PWD", "OLDPWD") and (secrecy_of(name) or re.search(SECRET_VARIABLE, name)):
            given.append((value, secrecy_of(name)))
        given += [(password, Secrecy.SURE) for password in re.findall(URL_PASSWORD, value) if name != HANDED_ON]
    values = [*_inherited(dict(variables)), *_worth_masking(given)]
    everywhere = frozenset(value for value, secrecy in values if secrecy is Secrecy.SURE or not _is_name(value))
    return KnownValues(everywhere, frozenset(value for value, _ in values) - everywhere)


def _is_name(value: str) -> bool:
    return (is_plain(value) and not re.search(r"[a-z]{16}", value)) or bool(re.fullmatch(CLASS_NAME, value))


def _inherited(variables: Mapping[str, str]) -> list[tuple[str, Secrecy]]:
    try:
        return [(value, Secrecy(level)) for value, level in json.loads(variables.get(HANDED_ON, "{}")).items() if value]
    except (ValueError, AttributeError):
        return []


def _worth_masking(given: Iterable[tuple[str, Secrecy]]) -> Iterator[tuple[str, Secrecy]]:
    """Each value, also as `repr` spells it, and its parts: a script may take a URL, a header or JSON apart."""
    for value, secrecy in given:
        is_path = os.path.exists(value) or (value.count("/") > 1 and os.path.isdir(os.path.dirname(value)))
        if is_harmless(value) or (is_path and secrecy is not Secrecy.SURE):
            continue
        if len(value) >= (4 if secrecy is Secrecy.SURE else 7 if value.isalpha() else 6):
            yield from ((spelling, secrecy) for spelling in (value, repr(value)[1:-1]))
        yield from ((value[start:end], Secrecy.SURE) for start, end in secrets_in(value) if end - start >= 6)
        yield from ((password, Secrecy.SURE) for password in re.findall(URL_PASSWORD, value))
        parts = re.findall(r"[\w+-]{6,}", value)
        yield from ((part, Secrecy.NONE) for part in parts if not is_plain(part) and not is_harmless(part))


def _occurrences(values: Iterable[str], text: str) -> Iterator[Span]:
    """A short or plain value counts only as a whole word."""
    for value in values:
        start = text.find(value)
        while start >= 0:
            end = start + len(value)
            is_inside_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            if not is_inside_word or (len(value) >= 8 and not (value.isalpha() and is_plain(value))):
                yield start, end
            start = text.find(value, end)
