"""Tell from a name whether it holds a secret, and from a value whether it reads like an ordinary name."""

import functools
import re
from enum import IntEnum


class Secrecy(IntEnum):
    NONE = 0
    MAYBE = 1  # `key`, which is as often a dict's.
    SURE = 2


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PASSWORDS = ("password", "passwords", "passwd", "passphrase", "passcode", "secret", "secrets", "apikey", "authkey")
SURE = words("auth authorization bearer cookie credential credentials creds jwt otp pat pin pw pwd webhook")
MAYBE = words("dsn keys login sas session sig signature")
OWNERS = words("access account api app auth aws client comet encryption license openai private signing ssh wandb")
"""What makes a `key` a secret."""
OF_MODELS = words(
    "audio backward bos cls decoder delimiter end eos first forward image last mask max min new next num pad padding "
    "per second sep single special start stop two unk video vision"
)
"""What makes a `token` or a `pass` no secret."""
ABOUT = words("dir env field file id len length name path prompt type url var")
"""Endings of names that are about a secret and hold none, such as `password_file`."""
FILLERS = words("b64 dev prod str string value")
STAND_IN = (
    r"▁?<.*>|\[\w*\]|\|\w+\||\$[A-Z_]+|[*.]*|None|[Tt]rue|[Ff]alse|(?:(?:Bearer|Basic|[Tt]oken) )?(?:\$?\{[^{}]*\})?"
)
"""A tokenizer's marker, a placeholder, or a header's start."""
PLAIN_PART = r"(?:[A-Z]?[a-z]{1,20}+(?:[A-Z][a-z]{1,20}+)*+[A-Z]{0,4}|[A-Z]{1,20}+)?(?:\d{1,4}+(?:[A-Za-z]\d{0,2})?)?"


@functools.lru_cache(maxsize=4096)
def secrecy_of(name: str) -> Secrecy:
    parts = [part.lower() for part in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-80:])]
    *_, before, last = "", "", *(part for part in parts if part not in FILLERS)
    if last in SURE or (last not in ABOUT and any(part.endswith(PASSWORDS) for part in parts)):
        return Secrecy.SURE
    if last.endswith("token") or last in ("pass", "dbpass"):
        return Secrecy.NONE if before in OF_MODELS else Secrecy.SURE
    if last in ("key", "keys", "tokens") and before in OWNERS:
        return Secrecy.SURE
    return Secrecy.MAYBE if last.endswith("key") or last in MAYBE else Secrecy.NONE


def is_plain(value: str) -> bool:
    """Whether the value is made of words and short numbers, as `layer1.weight`, `ResNet50` and `data/train` are."""
    return all(re.fullmatch(PLAIN_PART, part) for part in re.split(r"[\s_.,:/=-]", value))


def is_secret(value: str, secrecy: Secrecy) -> bool:
    """Whether a value that is given to such a name should be masked."""
    if secrecy is Secrecy.SURE:
        return len(value) >= 3 and not re.fullmatch(STAND_IN, value)
    if secrecy is Secrecy.NONE or not re.fullmatch(r"[\w!#$&+/@~-]{8,}+={0,2}", value):
        return False
    return not is_plain(value) or bool(re.fullmatch(r"[a-z]{10,}\d{2,}", value))
