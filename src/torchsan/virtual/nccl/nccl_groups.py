"""Process groups that pass for NCCL's, and are gloo's."""

import atexit
import datetime
import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from torchsan.compat.gpus import backends_of, gloo_twin, set_backend
from torchsan.probe import core
from torchsan.probe.core import of_probe
from torchsan.probe.patches import Patches
from torchsan.virtual.unsupported import needs_real_gpu

LINGER_SECONDS = 0.2
LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
c10d: Any = getattr(dist, "distributed_c10d", None)


class ProcessGroupNCCL:
    """A stand-in for builds without NCCL. Scripts name the class for its options, which change nothing here."""

    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        needs_real_gpu("virtual GPUs cannot emulate a bare `ProcessGroupNCCL`", "create it with `new_group`")


class Coalesced:
    """The works of one `_coalescing_manager` block."""

    def __init__(self) -> None:
        self.works: list[Any] = []

    def wait(self) -> bool:
        while self.works:
            self.works.pop(0).wait()
        return True


class Carriers(weakref.WeakKeyDictionary[Any, Any]):
    """For a group with gloo beside NCCL: a second gloo for NCCL's calls, which have an order of their own."""


class _Thread(threading.local):
    coalesced: Coalesced | None = None


thread = _Thread()


@functools.cache
def _linger_at_exit() -> None:
    """Pause at exit: a gloo thread needs the GIL to drop its last tensors, and aborts if Python exits first."""
    atexit.register(time.sleep, LINGER_SECONDS)


def _new_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Build a gloo group, or at full size a fake one, and file it under the backend that was asked for."""
    _linger_at_exit()
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    backend = arguments["backend"]
    config = str(c10d.BackendConfig(backend))
    carrier = "fake" if core.current.options.full_size else "gloo"
    if "nccl" not in config and carrier == "gloo":
        return original(**{**arguments, "device_id": None})
    # NCCL connects a new group at its first call, so making one waits for nobody.
    is_lazy = bool(arguments["global_ranks_in_group"]) and "gloo" not in config and LAZY_GLOO not in os.environ
    if is_lazy:
        os.environ[LAZY_GLOO] = "1"
    try:
        group, store = original(**{**arguments, "backend": carrier, "backend_options": None, "device_id": None})
    finally:
        if is_lazy:
            del os.environ[LAZY_GLOO]
    if store is not None:
        set_backend(group, backend, config, store)
        if carrier == "gloo" and "gloo" in config and group not in (carriers := of_probe(Carriers)):
            carriers[group] = gloo_twin(group, dist.PrefixStore("nccl", store), arguments["timeout"], "cuda:nccl")
    return group, store


def _batch(original: Callable[..., Any], /, p2p_op_list: Any) -> Any:
    """Post a batch in the order of its peers. A lazy gloo connects to them one by one, and a ring would hang."""
    is_valid = isinstance(p2p_op_list, list) and all(isinstance(each, dist.P2POp) for each in p2p_op_list)
    is_nccl = is_valid and p2p_op_list and "nccl" in backends_of(p2p_op_list[0].group)
    return original(sorted(p2p_op_list, key=lambda each: each.peer) if is_nccl else p2p_op_list)


def _split_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    parent, splits = given.get("parent_pg") or dist.group.WORLD, given.get("split_ranks")
    if not splits or "nccl" not in backends_of(parent):
        return original(*args, **kwargs)  # It has the words for that.
    members: Sequence[int] = dist.get_process_group_ranks(parent)
    create = functools.partial(
        dist.new_group,
        timeout=given.get("timeout"),
        group_desc=given.get("group_desc"),
        use_local_synchronization=len(members) < dist.get_world_size(),  # Only the parent's members are here.
    )
    groups = [create([members[rank] for rank in split]) for split in splits]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def _start_coalescing(original: Callable[..., None], group: Any, /, *args: Any, **kwargs: Any) -> None:
    if "nccl" in backends_of(group):
        thread.coalesced = Coalesced()
    else:
        original(group, *args, **kwargs)


def _end_coalescing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    coalesced, thread.coalesced = thread.coalesced, None
    return coalesced or original(*args, **kwargs)


def install(patches: Patches) -> None:
    for module in dist, c10d:
        patches.set(module, is_nccl_available=lambda: True)
        patches.add(module, ProcessGroupNCCL=getattr(module, "ProcessGroupNCCL", ProcessGroupNCCL))
        patches.wrap(module, "split_group", _split_group)
        patches.wrap(module, "batch_isend_irecv", _batch)
    patches.on_undo(of_probe(Carriers).clear)
    patches.set(c10d, default_pg_nccl_timeout=datetime.timedelta(minutes=10))
    patches.wrap(c10d, "_new_process_group_helper", _new_group)
    stock = vars(dist.ProcessGroup)["_device_types"].fget
    gpu_only = [torch.device("cuda")]
    patches.set(dist.ProcessGroup, _device_types=property(lambda g: stock(g) if "cpu:" in backends_of(g) else gpu_only))
    patches.wrap(dist.ProcessGroup, "_start_coalescing", _start_coalescing)
    patches.wrap(dist.ProcessGroup, "_end_coalescing", _end_coalescing)
