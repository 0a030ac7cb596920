"""Stand-ins for texts that are compared and never shown, so that they need not be stored.

A plain digest would let a reader try passwords against it. So each kind here is either keyed, or too short for that.
"""

import contextlib
import functools
import hmac
import os
import re
import zlib
from collections.abc import Sequence

from torchsan.runlog.layout import state_folder
from torchsan.stored.files import create_private

KEY_BYTES = 32


def outline(text: str) -> str:
    """Hash each word to one byte. Where one text quotes another, its outline contains the other's."""
    words = re.findall(r"\w+", text.replace("\\n", " "))  # A line break, as `repr` spells it.
    return bytes(zlib.crc32(word.encode()) & 0xFF for word in words).hex(" ")


def marked(words: Sequence[str], masked: Sequence[str]) -> list[str]:
    """Add `#` and a keyed hash to each masked word that has lost something. The key stays on this machine."""
    return [kept if kept == word else f"{kept}#{_mark(word)}" for word, kept in zip(words, masked, strict=True)]


def _mark(word: str) -> str:
    return hmac.digest(_key(os.path.join(state_folder(), "key")), os.fsencode(word), "sha256").hex()[:12]


@functools.cache
def _key(path: str) -> bytes:
    """Read or create the user's key. If it cannot be stored, use one for this process, which is enough for `diff`."""
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(create_private(path, os.O_APPEND), "ab") as output:
            if not os.path.getsize(path):  # If two processes append at once, both read the first one's.
                output.write(os.urandom(KEY_BYTES))
        with open(path, "rb") as file:
            if len(key := file.read(KEY_BYTES)) == KEY_BYTES:
                return key
    return os.urandom(KEY_BYTES)
