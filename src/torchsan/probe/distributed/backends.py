"""Which of a group's backends takes a call. With "cpu:gloo,cuda:nccl", the tensors' device decides."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchsan.compat.gpus import backends_of
from torchsan.probe.tensors.origins import ANYWHERE, origin_of


def backend_for(group: Any, tensors: Sequence[Tensor]) -> str:
    for_cpu, for_gpu = _by_device(backends_of(group))
    if for_cpu == for_gpu:
        return for_gpu
    # What C++ has made on a virtual GPU, such as DDP's buckets, does not know its device.
    return for_cpu if any(each.is_cpu and origin_of(each).place != ANYWHERE for each in tensors) else for_gpu


@functools.cache
def _by_device(config: str) -> tuple[str, str]:
    backends = dict(pair.partition(":")[::2] for pair in config.split(","))
    for_gpu = backends.get("cuda") or [*backends.values()][-1]
    return backends.get("cpu", for_gpu), for_gpu
