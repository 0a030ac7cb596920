"""The secret values that a process knows of, from its variables, its arguments and its supervisor."""

import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from torchsan.runlog.secrets.commands import HIDDEN, command_secrets, is_harmless
from torchsan.runlog.secrets.names import Secrecy, is_plain, secrecy_of
from torchsan.runlog.secrets.tokens import Span, secrets_in

HANDED_ON = "TORCHSAN_SECRET_VALUES"
MOST_HANDED_ON_BYTES = 16 << 10
SECRET_VARIABLE = r"(?i)(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|APIKEY|KEY|AUTH)(?:$|_)"
URL_PASSWORD = r"://[^\s/:@]{0,128}+:([^\s/@]{6,128}+)@"
CLASS_NAME = r"(?:[A-Z]{1,5}+[a-z]++\d{0,3}+|[A-Z]{1,4}+\d{1,3}+)++[A-Z]{0,3}"


class KnownValues(NamedTuple):
    """The values that are masked wherever they recur."""

    everywhere: frozenset[str]
    in_errors: frozenset[str]
    """Those that read like a name, as `resnet50` does. A finding needs such words, and an error may quote anything."""

    @classmethod
    def of(cls, given: Iterable[tuple[str, Secrecy]]) -> Self:
        values = list(given)
        everywhere = {value for value, secrecy in values if secrecy is Secrecy.SURE or not reads_like_name(value)}
        return cls(frozenset(everywhere), frozenset(value for value, _ in values) - everywhere)

    def spans_in(self, text: str) -> Iterator[Span]:
        return _occurrences(self.everywhere, text)

    def mask(self, text: str, also: Iterable[str] = ()) -> str:
        """Replace each word of a secret by one mask, so that the text keeps its lines and its number of words."""
        pieces: list[str] = []
        position = 0
        for start, end in sorted([*self.spans_in(text), *_occurrences(also, text), *secrets_in(text)]):
            if start > position or not pieces:
                pieces += [text[position:start], re.sub(r"\S+", HIDDEN, text[start:end])]
            position = max(position, end)
        return "".join([*pieces, text[position:]])


def known_values() -> KnownValues:
    return _known_values(tuple(os.environ.items()), tuple(map(str, getattr(sys, "argv", ())[1:])))


def handed_on(hidden: Mapping[str, Secrecy], environment: Mapping[str, str]) -> dict[str, str]:
    """The variable that tells a command's processes what was masked in it, so that they mask it too."""
    values, size = {}, 0
    found = [*_inherited(environment), *worth_masking(hidden.items())]
    for value, secrecy in sorted(found, key=lambda pair: (-pair[1], len(pair[0]))):
        if value not in values and (size := size + len(json.dumps(value)) + 5) < MOST_HANDED_ON_BYTES:
            values[value] = secrecy
    return {HANDED_ON: json.dumps(values)} if values else {}


@functools.lru_cache(maxsize=1)
def _known_values(variables: tuple[tuple[str, str], ...], arguments: tuple[str, ...]) -> KnownValues:
    given = list(command_secrets(["python", *arguments]).items())
    for name, value in variables:
        if name not in (HANDED_ON, "PWD", "OLDPWD") and (secrecy_of(name) or re.search(SECRET_VARIABLE, name)):
            given.append((value, secrecy_of(name)))
        given += [(password, Secrecy.SURE) for password in re.findall(URL_PASSWORD, value) if name != HANDED_ON]
    return KnownValues.of([*_inherited(dict(variables)), *worth_masking(given)])


def reads_like_name(value: str) -> bool:
    return (is_plain(value) and not re.search(r"[a-z]{16}", value)) or bool(re.fullmatch(CLASS_NAME, value))


def _inherited(variables: Mapping[str, str]) -> list[tuple[str, Secrecy]]:
    try:
        return [(value, Secrecy(level)) for value, level in json.loads(variables.get(HANDED_ON, "{}")).items() if value]
    except (ValueError, AttributeError):
        return []


def worth_masking(given: Iterable[tuple[str, Secrecy]]) -> Iterator[tuple[str, Secrecy]]:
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
    """Find the values in the text. A short or plain one counts only as a whole word."""
    for value in values:
        start = text.find(value)
        while start >= 0:
            end = start + len(value)
            is_inside_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            if not is_inside_word or (len(value) >= 8 and not (value.isalpha() and is_plain(value))):
                yield start, end
            start = text.find(value, end)
