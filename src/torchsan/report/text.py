"""Small pieces of text that the reports share."""

import importlib.metadata
import os

from rich.console import Console
from rich.text import Text

from torchsan.report.printable import printable


def console(*, stderr: bool) -> Console:
    # NO_COLOR leaves rich's bold in place. People who set it expect no escape codes at all.
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(stderr=stderr, color_system=None if plain else "auto", soft_wrap=True, force_jupyter=False)


def styled(*parts: str | tuple[str, str]) -> Text:
    """A line from plain parts and (text, style) parts. Nothing in them is read as markup."""
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(text), style) for text, style in pairs))


def short_path(path: str) -> str:
    return path.removeprefix(os.path.join(working_directory(), ""))


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # The command has removed it.
        return os.environ.get("PWD", os.sep)


def version() -> str:
    return importlib.metadata.version("torchsan")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
