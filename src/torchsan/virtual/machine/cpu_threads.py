"""Share the host's cores among ranks on virtual GPUs. torchrun does so by itself, and `spawn` does not."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    if not dist.is_available() or "OMP_NUM_THREADS" in os.environ:
        return
    all_cores = torch.get_num_threads()

    def join(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if torch.get_num_threads() == all_cores and dist.get_world_size() > 1:  # Else the script has chosen.
            torch.set_num_threads(max(1, all_cores // dist.get_world_size()))
            patches.on_undo(lambda: torch.set_num_threads(all_cores))

    for module in dist, dist.distributed_c10d:
        patches.wrap(module, "init_process_group", join)
