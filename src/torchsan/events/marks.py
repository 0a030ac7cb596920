"""Mark masked words, so that two recordings can be told apart by values that neither holds.

A plain digest would let a reader try passwords against it. A mark is made with a key that stays on this machine.
"""

import contextlib
import functools
import hmac
import os
from collections.abc import Sequence

from torchsan.events.files import create_private

KEY_BYTES = 32


def marked(words: Sequence[str], masked: Sequence[str]) -> list[str]:
    """The masked words. Each that has lost something ends in `#` and its mark."""
    return [kept if kept == word else f"{kept}#{_mark(word)}" for word, kept in zip(words, masked, strict=True)]


def _mark(word: str) -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return hmac.digest(_key(os.path.join(state, "torchsan", "key")), os.fsencode(word), "sha256").hex()[:12]


@functools.cache
def _key(path: str) -> bytes:
    """Where none can be kept, it lasts as long as this process, which is enough for `diff`."""
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(create_private(path, os.O_APPEND), "ab") as output:
            if not os.path.getsize(path):  # If two processes append at once, both read the first one's.
                output.write(os.urandom(KEY_BYTES))
        with open(path, "rb") as file:
            if len(key := file.read(KEY_BYTES)) == KEY_BYTES:
                return key
    return os.urandom(KEY_BYTES)
