"""Check the value of an option, whether it comes from a flag, a file or a call. A bad one raises ValueError."""

import os
import re
from collections.abc import Callable
from pathlib import Path

FAIL_ON = ("warning", "error", "never")
SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *([KMGT])(iB|B|)", re.IGNORECASE)


def at_least(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not str(value).isdecimal() or int(str(value)) < least:
            raise ValueError(f"expected a whole number, {least} or more, but got {value!r}")
        return int(str(value))

    return parse


def size(value: object) -> int:
    """Parse a size into bytes. GB counts in thousands, and GiB or G in 1024s."""
    if match := SIZE.fullmatch(str(value).strip()):
        number, prefix, unit = match.groups()
        base = 1000 if unit.upper() == "B" else 1024
        if count := int(float(number) * base ** ("KMGT".index(prefix.upper()) + 1)):
            return count
    raise ValueError(f"expected a size such as 16GiB, but got {value!r}")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, but got {value!r}")
    return value


def fail_on(value: object) -> str:
    if value not in FAIL_ON:
        raise ValueError(f"expected one of {', '.join(FAIL_ON)}, but got {value!r}")
    return str(value)


def text(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"expected a name or a path in quotes, but got {value!r}")
    return value


def path(value: object) -> Path:
    return Path(os.path.expanduser(text(value)))


def texts(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list in square brackets, but got {value!r}")
    return tuple(map(text, value))


def locate_code(folder: Path, entries: tuple[str, ...]) -> tuple[str, ...]:
    """Resolve each entry to a path in the folder, to the name of a package, or to both."""
    located = []
    for entry in entries:
        package, place = entry.strip("/"), folder / path(entry)
        found = [str(place)] * os.path.exists(place) + [package] * all(map(str.isidentifier, package.split(".")))
        if not found:
            raise ValueError(f"{entry!r} is neither a path that exists nor the name of a package")
        located += found
    return tuple(located)


def rules(value: object) -> tuple[str, ...]:
    from torchsan.findings.suppression import what_is_wrong_with  # Too slow for `--help`.

    names = texts(value)
    for mistake in filter(None, map(what_is_wrong_with, names)):
        raise ValueError(mistake)
    return names


def families(value: object) -> tuple[str, ...]:
    from torchsan.findings.rules import CHECKED_BY_RUN

    for name in (names := texts(value)):
        if name not in CHECKED_BY_RUN:
            raise ValueError(f"expected one of the families {', '.join(CHECKED_BY_RUN)}, but got {name!r}")
    return names


def gpu_model(value: object) -> str:
    from torchsan.config.gpu_models import GPU_MODELS

    if (name := str(value).lower()) not in GPU_MODELS:
        raise ValueError(f"expected one of {', '.join(GPU_MODELS)}, but got {value!r}")
    return name
