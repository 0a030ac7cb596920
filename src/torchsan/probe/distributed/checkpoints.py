"""See a load put a storage on a GPU. Unpickling a tensor from another rank is such a load too."""

from collections.abc import Callable
from typing import Any

import torch

from torchsan.probe import bus
from torchsan.probe.distributed import rank
from torchsan.probe.events.program import LoadedOntoGpu
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(torch.serialization, "default_restore_location", _restore)


def _restore(original: Callable[..., Any], storage: Any, location: str) -> Any:
    restored = original(storage, location)
    if (me := rank.current()) is not None and me.world > 1 and restored.device.type == "cuda":
        bus.publish(LoadedOntoGpu(restored.device.index))
    return restored
