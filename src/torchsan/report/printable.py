"""Users' text, made safe to show."""

import unicodedata

TAB = "    "
INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows escape codes and does not obey them."""
    text = text.replace("\t", TAB)
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in INVISIBLE else char for char in text)
