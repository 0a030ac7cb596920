"""A project's settings, from `torchsan.toml` or `[tool.torchsan]`. The keys are named as the options are."""

import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchsan.config import values
from torchsan.findings.suppression import nearest

OWN_FILE, PROJECT_FILE = "torchsan.toml", "pyproject.toml"


class BadSettings(ValueError):
    """The message names the file, the key and what is wrong."""


@dataclass(frozen=True)
class Settings:
    file: Path | None = None
    gpus: int | None = None
    gpu_memory: int | None = None
    keep_going: bool = False
    steps: int | None = None
    batches: int | None = None
    watch_only: bool = False
    keep_files: bool = False
    allow_uploads: bool = False
    runs_dir: Path | None = None
    """Where each run gets a new directory. One fixed directory could serve only once."""
    fail_on: str = "warning"
    json: Path | None = None
    sarif: Path | None = None
    html: Path | None = None
    ignore: list[str] = field(default_factory=list)
    user_code: list[str] = field(default_factory=list)
    """Absolute paths, and the names of installed packages."""


def find_settings(*starts: Path) -> Settings:
    """The nearest file at or above the first of these folders that has one. A search ends at a repository's root."""
    for start in starts:
        for folder in _upwards(start.absolute()):
            for file in folder / OWN_FILE, folder / PROJECT_FILE:
                if (table := _table_in(file)) is not None:
                    return _settings(file, table)
    return Settings()


def project_root(start: Path) -> Path:
    """The repository's root, or outside one the folder itself."""
    top = _upwards(start)[-1]
    return top if _is_root(top) else start


def _upwards(start: Path) -> list[Path]:
    folders = [start, *start.parents]
    return folders[: next((depth + 1 for depth, folder in enumerate(folders) if _is_root(folder)), None)]


def _is_root(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _table_in(file: Path) -> Any:
    if not os.path.isfile(file):
        return None
    try:
        content = file.read_bytes()
        if file.name == PROJECT_FILE and b"torchsan" not in content:
            return None  # Whatever is wrong with it is not our business.
        document = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise BadSettings(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadSettings(f"{file} is not valid TOML: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadSettings(f"{file} is not valid TOML: {error}") from error
    match document:
        case {"tool": {"torchsan": table}} if file.name == PROJECT_FILE or len(document) == 1:
            return table
    return document if file.name == OWN_FILE else None


def _settings(file: Path, table: Any) -> Settings:
    if not isinstance(table, dict):
        raise BadSettings(f"{file}: `tool.torchsan` must be a table")
    parsers = _parsers(file.parent)
    parsed = {}
    for key, value in table.items():
        if key not in parsers:
            raise BadSettings(f"{file}: there is no key {key!r}; {nearest(key, parsers)}")
        try:
            parsed[key.replace("-", "_")] = parsers[key](value)
        except ValueError as error:
            raise BadSettings(f"{file}: `{key}`: {error}") from error
    return Settings(file, **parsed)


def _parsers(folder: Path) -> dict[str, Callable[[Any], Any]]:
    def path(value: object) -> Path:
        return folder / os.path.expanduser(values.text(value))

    def user_code(value: object) -> list[str]:
        entries = []
        for entry in values.texts(value):
            package = entry.strip("/")
            found = [str(path(entry))] * os.path.exists(path(entry))
            found += [package] * all(map(str.isidentifier, package.split(".")))
            if not found:
                raise ValueError(f"{entry!r} is neither a path that exists nor the name of a package")
            entries += found
        return entries

    return {
        "gpus": values.at_least(0),
        "gpu-memory": values.size,
        "keep-going": values.flag,
        "steps": values.at_least(1),
        "batches": values.at_least(1),
        "watch-only": values.flag,
        "keep-files": values.flag,
        "allow-uploads": values.flag,
        "runs-dir": path,
        "fail-on": values.fail_on,
        "json": path,
        "sarif": path,
        "html": path,
        "ignore": values.rules,
        "user-code": user_code,
    }
