"""Keep secrets out of the two texts that could carry them into a log: the command, and an error's message."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"
LEAST_LENGTH = 8
_NAME = r"(?:[\w.-]*[_.-])?(?:token|secret|password|passwd|credentials?|apikey|(?:api|access|secret|private)[_-]key)"
VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIALS?|APIKEY|KEY|AUTH)($|_)", re.IGNORECASE)
OPTION = re.compile(f"-{_NAME}", re.IGNORECASE)
GIVEN = re.compile(rf"""(?<![\w.-])({_NAME}=|-{_NAME} +)(?:"[^"]*"|'[^']*'|\S+)""", re.IGNORECASE)
IN_URL = re.compile(r"(://[^/:@\s]*:)[^/@\s]+(?=@)")


def without_secrets(text: str) -> str:
    secrets = [value for name, value in os.environ.items() if len(value) >= LEAST_LENGTH and VARIABLE.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return IN_URL.sub(rf"\1{HIDDEN}", text)


def command_without_secrets(words: Sequence[str]) -> list[str]:
    """Also those that are given by name, as in `HF_TOKEN=...` and `--api-key ...`."""
    return [
        HIDDEN if OPTION.fullmatch(before) else GIVEN.sub(rf"\1{HIDDEN}", without_secrets(word))
        for before, word in zip(["", *words], words, strict=False)
    ]
