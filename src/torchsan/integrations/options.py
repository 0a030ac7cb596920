"""What to watch with, from the caller's arguments and the project's settings. Does not import torch."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchsan.config import OPTIONS_VARIABLE, values
from torchsan.config.settings import Settings, find_settings
from torchsan.supervisor import Gpus, choose_gpus

PARSERS: dict[str, Callable[[object], Any]] = {
    "gpus": values.at_least(0),
    "gpu_memory": values.size,
    "keep_going": values.flag,
    "fail_on": values.fail_on,
    "ignore": values.rules,
}


def is_watched() -> bool:
    """By `torchsan run`, or by a block or a test session of this process or its parent."""
    origins = sys.modules.get("torchsan.probe.origins")
    return OPTIONS_VARIABLE in os.environ or bool(origins and hasattr(origins.torch.UntypedStorage, "_origin"))


def configure(folder: Path, **given: object) -> tuple[Gpus, Settings]:
    """An argument that is None is left to the settings."""
    settings = find_settings(folder)
    ignored = settings.ignore
    for name, value in given.items():
        try:
            if value is not None:
                settings = replace(settings, **{name: PARSERS[name](value)})
        except ValueError as error:
            raise ValueError(f"`{name}`: {error}") from None
    settings = replace(settings, ignore=[*ignored, *settings.ignore])
    gpus = choose_gpus(settings.gpus)
    if given.get("gpu_memory") and not gpus.virtual:
        raise ValueError(f"a memory limit is for virtual GPUs, and this would run on {gpus}")
    return gpus, settings
