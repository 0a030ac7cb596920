"""NCCL, carried by gloo."""

import atexit
import datetime
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import INNER, KeySet, Operator, Registrations
from torchsan.probe.faults import CpuInNccl, SharedGpu, refuse
from torchsan.probe.origins import ANYWHERE, CPU, origin_of, set_origin
from torchsan.probe.patches import Patches
from torchsan.virtual.devices import machine, visible_gpus
from torchsan.virtual.kernels import BELOW
from torchsan.virtual.mixing import leading_origin, place_of
from torchsan.virtual.operands import Call
from torchsan.virtual.state import anywhere, state

VERSION = (2, 27, 5)
LINGER_SECONDS = 0.2
RESHAPED = ("allgather_", "_allgather_base_", "_reduce_scatter_base_", "reduce_scatter_", "gather_", "scatter_")
c10d: Any = getattr(dist, "distributed_c10d", None)


@functools.cache
def _linger_at_exit() -> None:
    """A gloo thread needs the GIL to drop its last tensors, and aborts the process if Python exits first."""
    atexit.register(time.sleep, LINGER_SECONDS)


def _new_group(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Build a gloo group, and file it under the backend that was asked for."""
    _linger_at_exit()
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    backend = arguments["backend"]
    config = str(c10d.BackendConfig(backend))
    if "nccl" not in config:
        return original(**{**arguments, "device_id": None})
    group, store = original(**{**arguments, "backend": "gloo", "backend_options": None, "device_id": None})
    if store is not None:
        c10d._world.pg_map[group] = backend, store
        c10d._world.pg_backend_config[group] = config
    return group, store


def _backends(group: Any) -> str:
    """Such as "cpu:gloo,cuda:nccl"."""
    return str(c10d._world.pg_backend_config.get(group or dist.group.WORLD, "cpu:gloo"))


def _collective(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    """Every collective passes here, those of DDP's C++ reducer too."""
    call = Call(operator, keys & BELOW, args, kwargs)
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    tensors, backends = call.tensors(), _backends(group)
    for tensor in tensors:
        if place_of(tensor) == CPU and "cpu:" not in backends:
            refuse(CpuInNccl(RuntimeError("No backend type associated with device type cpu"), operator.packet, tensor))
            set_origin(tensor, anywhere(state.current))
    if (
        "nccl" in backends
        and (on_gpu := next((tensor for tensor in tensors if place_of(tensor) >= 0), None)) is not None
    ):
        _claim_gpu(group, on_gpu)
    if operator.packet in ("send", "recv_") and "cpu:" not in backends:
        call = call._replace(args=(*args[:3], 0))  # NCCL ignores tags.
    origin = leading_origin(tensors)
    for tensor in tensors:
        if origin_of(tensor).place == ANYWHERE:
            set_origin(tensor, origin.derived)
    dispatcher.include(INNER, False)
    try:
        return _in_gloos_shapes(call).run()
    finally:
        dispatcher.include(INNER, True)


def _in_gloos_shapes(call: Call) -> Call:
    """NCCL counts elements, where gloo compares shapes."""
    if call.operator.packet in RESHAPED and all(tensor.is_contiguous() for tensor in call.tensors()):
        return call.with_tensors(lambda tensor: tensor.detach().view(-1))
    return call


def _claim_gpu(group: Any, tensor: Tensor) -> None:
    gpu = visible_gpus()[place_of(tensor)]
    owner, rank = _first_claimant(group.group_name, gpu, group.rank()), group.rank()
    if owner != rank:
        version = ".".join(map(str, VERSION))
        message = (
            f"NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details), NCCL version {version}\n"
            "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
            f"Duplicate GPU detected : rank {rank} and rank {owner} both on CUDA device {gpu}"
        )
        refuse(SharedGpu(dist.DistBackendError(message), tensor, (min(owner, rank), max(owner, rank))))


@functools.cache
def _first_claimant(group_name: str, gpu: int, rank: int) -> int:
    """Through the group's store, so that no collective is added."""
    store = c10d._get_process_group_store(c10d._resolve_process_group(group_name))
    return int(store.compare_set(f"torchsan/{machine.name}/{gpu}", "", str(rank)))


def _all_reduce(
    original: Callable[..., Any], tensor: Tensor, op: Any = None, group: Any = None, async_op: bool = False
) -> Any:
    """NCCL averages integers, and gloo refuses to."""
    op = dist.ReduceOp.SUM if op is None else op
    if op != dist.ReduceOp.AVG or tensor.is_floating_point() or tensor.is_complex() or not tensor.is_cuda:
        return original(tensor, op, group, async_op)
    work = original(tensor, dist.ReduceOp.SUM, group, True)
    if work is not None:
        work.wait()
        tensor.div_(dist.get_world_size(group), rounding_mode="trunc")
    return work if async_op else None


def install(patches: Patches, registrations: Registrations) -> None:
    patches.set(torch.cuda.nccl, version=lambda: VERSION)
    if not dist.is_available():
        return
    for module in dist, c10d:
        patches.set(module, is_nccl_available=lambda: True)
    patches.set(c10d, default_pg_nccl_timeout=datetime.timedelta(minutes=10))
    patches.wrap(c10d, "_new_process_group_helper", _new_group)
    stock = vars(dist.ProcessGroup)["_device_types"].fget
    gpu_only = [torch.device("cuda")]
    patches.set(dist.ProcessGroup, _device_types=property(lambda g: stock(g) if "cpu:" in _backends(g) else gpu_only))
    patches.wrap(dist, "all_reduce", _all_reduce)
    for name in dispatcher.operator_names():
        # NCCL chooses a barrier's GPU by itself.
        if name.startswith("c10d::") and "barrier" not in name and name != "c10d::check_for_nan":
            registrations.add(name, INNER, functools.partial(_collective, Operator(name)))
