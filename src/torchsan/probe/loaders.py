"""A batch comes into being where it leaves its DataLoader, whatever it was collated from."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from torchsan.probe.frames import user_stack
from torchsan.probe.origins import CPU, How, Origin, origin_of, set_origin
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in


def install(patches: Patches) -> None:
    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", _next_batch)


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    batch = original(iterator)
    stack = user_stack()
    for tensor in tensors_in(batch):
        if (origin := origin_of(tensor)).place == CPU:
            set_origin(tensor, Origin(CPU, How.BATCH, stack, is_pinned=origin.is_pinned))
    return batch
