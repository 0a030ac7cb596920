"""Users' text, made safe to show."""

import unicodedata

TAB = "    "
INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """Escape codes in a source line or a name are shown, not obeyed."""
    text = text.replace("\t", TAB)
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in INVISIBLE else char for char in text)
