"""What to watch with, from the caller's arguments and the project's settings. Does not import torch."""

import os
import sys
from pathlib import Path

from torchsan.config import OPTIONS_VARIABLE
from torchsan.config.errors import UsageError
from torchsan.config.settings import find_settings
from torchsan.config.user_options import Options
from torchsan.supervisor import Gpus, choose_gpus


def is_watched() -> bool:
    """Whether `torchsan run`, a block or a test session already watches this process."""
    origins = sys.modules.get("torchsan.probe.tensors.origins")
    return OPTIONS_VARIABLE in os.environ or bool(origins and hasattr(origins.torch.UntypedStorage, "_origin"))


def configure(folder: Path, **given: object) -> tuple[Gpus, Options]:
    """Put the arguments that are not None over the project's settings, and choose the GPUs."""
    options = find_settings(folder).overridden(**given)
    gpus = choose_gpus(options.gpus, os.environ)
    if given.get("gpu_memory") and not gpus.virtual:
        raise UsageError(f"a memory limit is for virtual GPUs, and this would run on {gpus}")
    return gpus, options
