"""Find what looks like a secret in a text: a message, a comment or the inside of a string.

Each pattern takes linear time: it starts only where a word starts, or its repeats are bounded or possessive. They are
compiled on first use, because most processes never need them.
"""

import itertools
import re
from collections.abc import Iterator

from torchsan.runlog.secrets.names import Secrecy, is_plain, is_secret, secrecy_of

Span = tuple[int, int]

SHAPES = (
    r"(?<![A-Za-z0-9_-])(?:"
    r"(?:hf|api_org|gh[pousr]|npm|gsk|r8|[sr]k_(?:live|test))_(?![a-z]{1,24}\b)[A-Za-z0-9]{16,}+(?!_)"
    r"|(?:github_pat_|wandb_v1_|glpat-|xox[a-z]-|pypi-Ag|nvapi-|xai-|AIza|ya29\.|dckr_pat_)[\w-]{16,}+"
    r"|sk-(?![a-z-]{1,40}(?![\w-]))[\w-]{16,}+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,}+\.[\w.-]{8,}+"
    r")"
)
"""Tokens whose issuers give them a prefix."""
BY_POSITION = (
    r"://(?!git@)([^\s/'\"]{1,512})@"
    r"|://([\w.-]{0,128}+:(?!\d{1,5}/)[^\s@'\"]{1,128}+)@"
    r"|PRIVATE KEY-----((?:[A-Za-z0-9+/=\s]|\\n)++)"
    r"|hooks\.slack\.com/\w{1,20}/([\w/]++)|/api/webhooks/([\w/-]++)"
    r"|\b(?:curl|wget) [^\n]{0,200}?(?:-u|--user) ?([^\s:'\"]{1,128}+:[^\s'\"]++)"
    r"|\bwandb login (?:--relogin )?(\w[\w-]{7,}+)"
    r"|\b(?:mysql\w{0,5}|sshpass|login) (?:[^\n]{0,200}? )??-p ?([^\s'\"]++)"
)
"""Credentials in a URL or in a well-known command, and private keys."""
QUERY = r"(?<![^\s'\"(<])(?=[^\s'\"?(<]*?/)[^\s'\"?(<]*+\?(?=[\w%])([^\s'\"<>#)`]++)"
NAMED = (
    r"(?<![\w.-])(?P<name>[\w.-]{2,80}+)(?P<sign>\\?['\"]?\]? ?[:=] ?| (?:is )?+ *+)"
    r"(?=(?:\\?(?P<quote>['\"])(?![,) ])(?P<quoted>[^'\"\\\n]{1,512}+)|(?P<bare>[^\s'\"`,;&()\[\]\\]{1,512}+)))"
)
HINTS = r"pass|secret|key|token|auth|cred|bearer|basic|cookie|jwt|otp|pat\b|pin\b|pwd?\b|sig|webhook|login|session"
"""A quick test before `NAMED`: each name of a secret contains one of these."""
LONG_WORD = r"(?<![A-Za-z0-9+/_-])[A-Za-z0-9+/_-]{20,}+={0,2}"
_PAIRS = (
    "abcdgiklmnprstuvwxy baeilorsuy cacehiklmorstu dadeilorsu eabcdefgilmnopqrstvwxy faefilorstu gaehilnorsu "
    "haeiort iabcdefglmnoprstvxz j keis lacdeilostuy mabeimopsu nacdefgiklnopstuv oabcdfgiklmnoprstuvw paeiloprstuy "
    "qu racdefgiklmnoprstuvy sacehiklmopstuy tacdefhilmoprstuy uabcefgilmnprst vaeio waehinors xceipt yinpst ze "
)
FOLLOWERS = {letters[0]: letters[1:] for letters in _PAIRS.split()}
"""For each letter, those that commonly follow it in English words."""
DIGEST_NAMES = r"(?i)(?:sha\d*|md5|hash|digest|checksum|commit|revision|blob|tree|snapshots)\W{1,6}$"


def secrets_in(text: str) -> Iterator[Span]:
    """Find the spans that look like secrets. They may overlap."""
    yield from (found.span() for found in re.finditer(SHAPES, text))
    yield from (found.span(found.lastindex or 0) for found in re.finditer(BY_POSITION, text))
    if "?" in text:
        yield from _query_values(text)
    if re.search(HINTS, text.lower()):
        yield from _named_values(text)
    yield from _random_words(text)


def names_a_digest(text: str, end: int) -> bool:
    """Whether the text up to there announces a commit or a checksum, which looks just like a key."""
    return bool(re.search(DIGEST_NAMES, text[max(end - 20, 0) : end]))


def _query_values(text: str) -> Iterator[Span]:
    for query in re.finditer(QUERY, text):
        for pair in re.finditer(r"(?:[\w.-]{1,40}+=(?=[^&=]))?([^&]++)", query[1]):
            if not re.fullmatch(r"\d{1,3}|true|false", pair[1]):
                yield query.start(1) + pair.start(1), query.start(1) + pair.end(1)


def _named_values(text: str) -> Iterator[Span]:
    for found in re.finditer(NAMED, text):
        name, sign, group = found["name"], found["sign"], "quoted" if found["quote"] else "bare"
        value = found[group]
        secrecy = Secrecy.MAYBE if name == "Basic" else secrecy_of(name)
        words_before = text[max(found.start() - 20, 0) : found.start()].split()
        if not secrecy or (words_before and not secrecy_of(f"{words_before[-1]} {name}") and name != "Basic"):
            continue  # Also "the forward pass: float32".
        is_prose = sign.strip() in ("", "is") and not name.startswith("--") and name not in ("Bearer", "Basic", "login")
        if is_prose:  # "wrong password 'abc'", but not "unknown token 'abc'".
            is_masked = "pass" in name.lower()[:-2] and (group == "quoted" or _is_odd(value))
        elif group == "quoted" or sign == "=" or name.startswith("--"):
            is_masked = is_secret(value, secrecy)
        else:
            is_masked = is_secret(value, secrecy) and _is_odd(value)
        if is_masked:
            yield found.span(group)


def _is_odd(value: str) -> bool:
    """Whether the value is no word of a sentence."""
    return len(value) >= 6 and value[0].isalnum() and (not is_plain(value.rstrip(".!?")) or value[-1].isdigit())


def _random_words(text: str) -> Iterator[Span]:
    for found in re.finditer(LONG_WORD, text):
        is_path = re.search(r"^/[a-z]{3,4}/|(?:^|/)[A-Za-z][a-z]{4,20}(?:[/_-]|$)", found[0])
        if not is_path and _is_random(found[0]):
            parts = [found.span()]
        else:
            inner = re.finditer(r"[A-Za-z0-9+]{20,}+|[0-9a-f]{8}(?:-[0-9a-f]{4}){4}[0-9a-f]{8}", found[0])
            parts = [(found.start() + p.start(), found.start() + p.end()) for p in inner if _is_random(p[0])]
        yield from (span for span in parts if not names_a_digest(text, span[0]))


def _is_random(word: str) -> bool:
    """Whether the word is long hexadecimal, or its neighbouring characters are seldom neighbours in a name."""
    if re.fullmatch(r"[0-9a-fA-F-]+", word):
        return len(word) >= 32 and len(set(word)) > 8
    if len(re.findall(r"[/_-]", word)) > len(word) / 8 or len(set(word)) < 12 or "abcdef" in word.lower():
        return False
    return sum(itertools.starmap(_oddness, itertools.pairwise(word))) > 3


def _oddness(first: str, second: str) -> float:
    """Score a pair of neighbouring characters. The mean is about 0.6 in a random word, and below 0 in a name."""
    if not (first + second).isalnum() or (first + second).isdigit():
        return 0
    if not (first + second).isalpha() or (first.islower() and second.isupper()):
        return 0.5
    return -1 if second.lower() in FOLLOWERS[first.lower()] else 2
