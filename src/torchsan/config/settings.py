"""A project's settings, from `torchsan.toml` or `[tool.torchsan]`. The keys are named as the options are."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchsan.config.errors import UsageError
from torchsan.config.user_options import DECLARED, Options
from torchsan.findings.suppression import nearest

OWN_FILE, PROJECT_FILE = "torchsan.toml", "pyproject.toml"
KEYS = {name.replace("_", "-"): name for name, option in DECLARED.items() if option.is_setting}


def find_settings(*starts: Path) -> Options:
    """Read the nearest file at or above the first folder that has one. A search ends at a repository's root."""
    for start in starts:
        for folder in _upwards(start.absolute()):
            for file in folder / OWN_FILE, folder / PROJECT_FILE:
                if (table := _table_in(file)) is not None:
                    return _settings(file, table)
    return Options()


def settings_for(command: Sequence[str]) -> Options:
    """Read the settings of the working directory, or failing that of the command's script."""
    script = script_in(command)
    return find_settings(Path(), *([script.parent] if script else []))


def script_in(command: Sequence[str]) -> Path | None:
    return next((Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)), None)


def for_run(settings: Options, flags: Mapping[str, object]) -> Options:
    """Drop the settings that cannot go with these flags of `run`."""
    if flags.get("full_size"):
        if clash := next((name for name in ("keep_files", "allow_uploads", "watch_only") if flags[name]), None):
            raise UsageError(f"--full-size makes up its values, so it cannot go with --{clash.replace('_', '-')}")
        settings = settings.without("keep_files", "allow_uploads", "watch_only")
    elif flags.get("nodes"):
        raise UsageError("--nodes needs --full-size")
    if flags["watch_only"]:
        settings = settings.without("steps", "batches")
    elif flags["steps"] or flags["batches"]:
        settings = settings.without("watch_only")
    options = settings.overridden(**flags)
    if not options.watch_only:
        return settings
    if options.steps or options.batches:
        raise UsageError("--watch-only never stops or shortens the command, so it cannot go with --steps or --batches")
    return settings.without("gpus", "keep_going")._replace(fail_on="never")  # Those are there for rehearsals.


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
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}") from error
    match document:
        case {"tool": {"torchsan": table}} if file.name == PROJECT_FILE or len(document) == 1:
            return table
    return document if file.name == OWN_FILE else None


def _settings(file: Path, table: Any) -> Options:
    if not isinstance(table, dict):
        raise UsageError(f"{file}: `tool.torchsan` must be a table")
    parsed = {}
    for key, value in table.items():
        if key not in KEYS:
            raise UsageError(f"{file}: there is no key {key!r}; {nearest(key, KEYS)}")
        option = DECLARED[KEYS[key]]
        try:
            parsed[KEYS[key]] = option.locate(file.parent, option.parse(value))
        except ValueError as error:
            raise UsageError(f"{file}: `{key}`: {error}") from error
    return Options(file=file, **parsed)
