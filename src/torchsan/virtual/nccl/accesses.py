"""Publish what a collective reads and writes, and each way of waiting for one but `wait`."""

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torchsan.compat.gpus import backends_of
from torchsan.probe.code.frames import LIBRARY, Owner, outward, owner_of
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import CollectiveIssued, CollectiveWaited, DeviceWaited
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU
from torchsan.probe.tensors.watchlist import Watchlist
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.devices import device_count
from torchsan.virtual.nccl import gloo
from torchsan.virtual.operands import OperatorCall, index_of
from torchsan.virtual.ops.accesses import dense, publish

PUBLIC_API = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")


def publish_collective(call: OperatorCall, group: Any, result: Any, *, is_nccl: bool) -> None:
    is_async = _is_scripts_call() and call.arguments().get("async_op", True)
    if is_async or of_probe(Watchlist):
        publish(_event_of, call, group, gloo.work_in(result) if is_async else None, is_nccl)


def _is_scripts_call() -> bool:
    frames = (each for each in outward(sys._getframe()) if owner_of(each.f_code.co_filename) is not Owner.TORCHSAN)
    for depth, frame in enumerate(frames):
        if frame.f_globals.get("__name__") not in PUBLIC_API:
            return depth > 0 and owner_of(frame.f_code.co_filename) >= LIBRARY
    return False


def _event_of(call: OperatorCall, group: Any, work: object, is_nccl: bool) -> CollectiveIssued:
    name, writes, reads = call.operator.packet.strip("_"), dense(call.args[:1]), dense(call.args[1:2])
    is_root = call.arguments().get("root_rank") == group.rank()
    if name == "send" or (name, is_root) in (("broadcast", True), ("reduce", False)):
        reads, writes = writes, []
    elif name in ("allreduce", "allreduce_coalesced", "reduce"):
        reads = writes
    is_flat_gather = name == "allgather_base" and reads and all(each.is_contiguous() for each in (*reads, *writes))
    own_share = [(reads[0].view(-1), writes[0].view(group.size(), -1)[group.rank()])] if is_flat_gather else []
    stream = next((streams.current_id(gpu) for gpu in map(index_of, (*reads, *writes)) if gpu != CPU), None)
    return CollectiveIssued(name, group.group_name, reads, writes, own_share, stream, is_nccl, work)


def _barrier(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    for index in CPU, *range(device_count() if "nccl" in backends_of(group) else 0):
        streams.publish(DeviceWaited, index)
    return original(group, *args, **kwargs)


def _ask(original: Callable[..., Any], work: Any) -> Any:
    """Take a true answer for a wait, and a future too: its callbacks and C++ wait unseen."""
    if (answer := original(work)) is not False:
        streams.publish(CollectiveWaited, work, None)
    return answer


def install(patches: Patches) -> None:
    if dist.is_available():
        patches.wrap(dist.ProcessGroup, "barrier", _barrier)
        for name in "is_completed", "get_future", "synchronize":
            patches.wrap(dist.Work, name, _ask)
