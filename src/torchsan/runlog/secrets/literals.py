"""Mask the secrets in Python source, so that it still parses and each character keeps its line and column.

`tokenize` will not do: the source may be one line of a statement, or have been edited since it ran.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torchsan.runlog.secrets.names import Secrecy, is_secret, secrecy_of, words
from torchsan.runlog.secrets.tokens import SHAPES, Span, names_a_digest, secrets_in

IN_STRING, IN_CODE = "*", "_"
LEXEME = (
    r"(?s)#(?P<comment>[^\n]*+)"
    r"|(?P<prefix>[A-Za-z]{0,2}+)(?:(?P<fence>'''|\"\"\")(?P<long>(?:[^\\'\"]++|\\.|(?!(?P=fence))['\"])*+)(?P=fence)?"
    r"|(?P<quote>['\"])(?P<short>(?:[^\\'\"\n]++|\\.|(?!(?P=quote))['\"])*+)(?P=quote)?)"
    r"|(?P<word>\.?\w[\w.]*+)|[=!:+<>]?=|\\\n|[^ \t\r]"
)
ESCAPE = r"(?s)\\(?:N\{[\w -]{1,99}\}|x\w\w|u\w{4}|U\w{8}|.)"
IGNORE_COMMENT = r"#\s*+torchsan:\s*+ignore\b\s*+(?:\[[\w\s,/-]*+\])?"
TAKE_A_NAME = words("get getenv pop putenv set setattr setdefault setenv add_argument add_header option")
"""Calls such as `getenv("HF_TOKEN", "...")`, whose first argument names the second."""
KEYWORDS = words("and else in not or return")


@dataclass
class _Bracket:
    """How secret the literals are at one depth of brackets."""

    callee: str = ""
    outside: Secrecy = Secrecy.NONE
    each_item: Secrecy = Secrecy.NONE
    this_item: Secrecy = Secrecy.NONE
    annotated: Secrecy = Secrecy.NONE
    default: Secrecy = Secrecy.NONE


def mask_source(source: str, known_in: Callable[[str], Iterable[Span]]) -> tuple[str, set[str]]:
    """The masked source, and the values that were found. `known_in` finds what is known to be secret from elsewhere."""
    texts = [
        (lexeme, group, list(_secrets_of(lexeme, group, secrecy, known_in)))
        for lexeme, group, secrecy in _texts_and_numbers(source)
    ]
    values = {lexeme[group][start:end] for lexeme, group, found in texts for start, end in found}
    wholes = {lexeme[group] for lexeme, group, found in texts if (0, len(lexeme[group])) in found}
    pieces, position = [], 0
    for lexeme, group, found in texts:
        text = lexeme[group]
        if found := [(0, len(text))] if text in wholes and len(text) >= 6 else found:
            pieces += [source[position : lexeme.start(group)], _masked(text, found, group, lexeme["prefix"] or "")]
            position = lexeme.end(group)
    return "".join([*pieces, source[position:]]), values


def _secrets_of(
    lexeme: re.Match[str], group: str, secrecy: Secrecy, known_in: Callable[[str], Iterable[Span]]
) -> Iterator[Span]:
    text = lexeme[group]
    if group == "word":
        if not text.isdecimal() or secrecy is Secrecy.SURE or (0, len(text)) in known_in(text):
            yield 0, len(text)
        return
    if is_secret(text, secrecy) and not (secrecy_of(text) and re.fullmatch(r"[A-Z]+(?:_[A-Z]+)+|--[a-z_-]+", text)):
        yield 0, len(text)
    yield from known_in(text)
    if len(text) >= 8 and not (re.fullmatch(r"[0-9a-f]+", text) and names_a_digest(lexeme.string, lexeme.start())):
        yield from secrets_in(text)


def _texts_and_numbers(source: str) -> Iterator[tuple[re.Match[str], str, Secrecy]]:
    """Each comment, string, long number and bare token, with the secrecy of the name that it is given to."""
    brackets, name, before = [_Bracket()], "", ""
    for lexeme in re.finditer(LEXEME, source):
        here, sign = brackets[-1], lexeme[0]
        if lexeme["comment"] is not None:
            yield lexeme, "comment", Secrecy.NONE
        elif lexeme["prefix"] is not None:
            group = "long" if lexeme["fence"] else "short"
            yield lexeme, group, here.this_item
            name, before = lexeme[group] if re.fullmatch(r"[\w.-]{2,80}", lexeme[group]) else "", "string"
        elif lexeme["word"]:
            if (len(sign) >= 4 and sign.isdecimal()) or (len(sign) >= 19 and re.fullmatch(SHAPES, sign)):
                yield lexeme, "word", here.this_item
            name, before = ("", "") if sign in KEYWORDS else (sign[-80:], "name")
        elif sign in ")]}":
            brackets = brackets if len(brackets) > 1 else [_Bracket(), _Bracket()]
            brackets.pop()
            name, before = name if sign == "]" and before == "string" else "", "name"
        elif sign != "\\\n" and (sign != "\n" or len(brackets) == 1):
            if sign in "([{":
                brackets.append(_opened(sign, name if before == "name" else None, here.this_item))
            elif sign == "," and len(brackets) == 1:  # `user, password = "a", "b"`
                here.annotated = max(here.annotated, secrecy_of(name) if before == "name" else Secrecy.NONE)
            else:
                _pass_sign(here, sign, name, is_quoted=before == "string")
            name = before = ""


def _opened(sign: str, callee: str | None, outside: Secrecy) -> _Bracket:
    if callee is None:
        inside = min(outside, Secrecy.MAYBE) if sign == "{" else outside
    elif sign == "(" and re.search(r"(?i)(?:login|auth|authenticate|secretstr|set_?(?:token|password))$", callee):
        inside = Secrecy.SURE
    else:
        inside = min(outside, Secrecy.MAYBE) if sign == "(" else Secrecy.NONE
    return _Bracket((callee or "").rpartition(".")[2], outside, inside, inside)


def _pass_sign(here: _Bracket, sign: str, name: str, *, is_quoted: bool) -> None:
    if sign in ("=", ":=", "+=") or (sign == ":" and is_quoted):
        default = here.default if name == "default" else Secrecy.NONE
        inherited = here.each_item if secrecy_of(name) else min(here.this_item, Secrecy.MAYBE)  # `login(key="a")`
        here.this_item = max(secrecy_of(name), here.annotated, default, inherited)
    elif sign in ("==", "!="):  # Parsers compare their tokens with words.
        here.this_item = min(secrecy_of(name), Secrecy.MAYBE if "token" in name else Secrecy.SURE)
    elif sign == ":":
        here.annotated = secrecy_of(name)
    elif sign in ",;\n":
        here.this_item, here.annotated = here.each_item, Secrecy.NONE
        if sign == "," and is_quoted and (here.callee in TAKE_A_NAME or name.startswith("--")):
            here.this_item = max(secrecy_of(name), here.outside)
            here.default = max(here.default, here.this_item)


def _masked(text: str, spans: list[Span], group: str, prefix: str) -> str:
    if group == "word":
        return IN_CODE * len(text)
    hidden = bytearray(len(text))

    def mark(start: int, end: int, value: bool) -> None:
        hidden[start:end] = bytes([value]) * (end - start)

    for start, end in spans:
        mark(start, end, True)
    if group == "comment":
        for found in re.finditer(IGNORE_COMMENT, f"#{text}"):
            mark(max(found.start() - 1, 0), found.end() - 1, False)
    else:
        for found in re.finditer(ESCAPE, text):  # Half an escape would not parse.
            mark(*found.span(), any(hidden[found.start() : found.end()]) and found[0] != "\\\n")
        for position in _fields(text) if set(prefix.lower()) & {"f", "t"} else ():
            hidden[position] = False
    return "".join(IN_STRING if hide and char not in "\r\n" else char for char, hide in zip(text, hidden, strict=True))


def _fields(text: str) -> Iterator[int]:
    """The positions in an f-string that hold braces or code, less the insides of that code's own strings."""
    depth, quote, position = 0, "", 0
    while position < len(text):
        char = text[position]
        if not depth and text.startswith("{{", position):
            yield position
            yield (position := position + 1)
        elif char == quote or (not quote and (depth or char in "{}")):
            yield position
            quote = char if char in "'\"" and not quote else ""
            depth = max(depth + (char == "{") - (char == "}"), 0)
        position += 1
