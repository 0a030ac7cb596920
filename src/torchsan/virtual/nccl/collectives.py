"""NCCL's collectives: what it refuses. gloo carries the rest."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import INNER, KeySet, Operator, Registrations
from torchsan.compat.gpus import backends_of, store_of
from torchsan.config import cast
from torchsan.probe import core
from torchsan.probe.core import of_probe
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.backends import backend_for
from torchsan.probe.events.faults import CpuInNccl, RefusedByNccl, SharedGpu, refuse
from torchsan.probe.operators import BELOW
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import ANYWHERE, CPU, UNKNOWN, origin_of, set_origin
from torchsan.probe.values import tensors_among
from torchsan.virtual.machine.devices import Machine, visible_gpus
from torchsan.virtual.machine.thread_state import anywhere, state
from torchsan.virtual.nccl import accesses, gloo, mailbox, nccl_groups
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops.mixing import leading_origin, place_of
from torchsan.virtual.unsupported import needs_real_gpu

VERSION = (2, 27, 5)
LAYOUT_IS_CHECKED = {
    **dict.fromkeys(["allreduce_", "broadcast_", "reduce_", "reduce_scatter_", "send", "recv_"], slice(1)),
    **dict.fromkeys(["_allgather_base_", "_reduce_scatter_base_", "alltoall_", "alltoall_base_"], slice(2)),
    "allgather_": slice(1, 2),
}
"""The arguments whose layout NCCL checks. It copies the lists of `all_gather` and `reduce_scatter`."""
DENSE_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
BITWISE = ("BAND", "BOR", "BXOR")


def _collective(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    """Check a collective as NCCL would, and run it. Those of DDP's C++ reducer pass here too."""
    call = OperatorCall(operator, keys & BELOW, args, kwargs)
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    tensors, backends = call.tensors(), backends_of(group)
    for tensor in tensors:
        if place_of(tensor) == CPU and "cpu:" not in backends:
            refuse(CpuInNccl(RuntimeError("No backend type associated with device type cpu"), operator.packet, tensor))
            set_origin(tensor, anywhere(state.current))
    on_gpu = next((tensor for tensor in tensors if place_of(tensor) >= 0), None)
    is_nccl, reduction = backend_for(group, tensors) == "nccl", gloo.reduction_of(call)
    if is_nccl and not any(tensor.is_meta for tensor in tensors):
        if refusal := _refusal_of(call, tensors, reduction):
            refuse(refusal)
        if on_gpu is not None:
            _claim_gpu(group, on_gpu)
    origin = leading_origin(tensors)
    for tensor in tensors:
        if origin_of(tensor).place == ANYWHERE:
            set_origin(tensor, origin.derived)
    dispatcher.include(INNER, False)
    try:
        is_carried = is_nccl and not core.current.options.full_size
        result = gloo.carry(call, group, tensors, reduction) if is_carried else call.run()
    finally:
        dispatcher.include(INNER, True)
    accesses.publish_collective(call, group, result, is_nccl=is_nccl)
    if coalesced := nccl_groups.thread.coalesced:
        coalesced.works.append(gloo.work_in(result))
    return result


def _barrier(operator: Operator, keys: KeySet, /, tensor: Tensor, boxed: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a barrier. Beside gloo, NCCL takes it only if it is given a device, or the job was."""
    if (carrier := of_probe(nccl_groups.Carriers).get(dist.ProcessGroup.unbox(boxed))) is not None:
        if operator.packet == "barrier" and (place_of(tensor) >= 0 or ((me := rank.current()) and me.is_eager)):
            boxed = carrier.boxed()
        set_origin(tensor, UNKNOWN)
    return operator.redispatch(keys & BELOW, tensor, boxed, *args, **kwargs)


def _refusal_of(call: OperatorCall, tensors: list[Tensor], reduction: str | None) -> RefusedByNccl | None:
    packet = call.operator.packet
    if packet == "recv_any_source_":
        return RefusedByNccl(RuntimeError("ProcessGroupNCCL does not support recvAnysource"), "any source")
    for tensor in tensors_among(call.args[LAYOUT_IS_CHECKED.get(packet, slice(0))]):
        if tensor.is_sparse:
            return RefusedByNccl(ValueError("Tensors must be CUDA and dense"), "sparse", tensor)
        if packet not in ("send", "recv_") and not _is_contiguous(tensor):
            return RefusedByNccl(ValueError("Tensors must be contiguous"), "strided", tensor)
    if reduction in BITWISE:
        return RefusedByNccl(ValueError(f"Cannot use ReduceOp.{reduction} with NCCL"), "bitwise")
    for tensor in tensors:
        if tensor.dtype == torch.int16:
            message = "Input tensor data type is not supported for NCCL process group: Short"
            return RefusedByNccl(TypeError(message), "int16", tensor)
        if reduction and gloo.is_float8(tensor):
            needs_real_gpu("virtual GPUs cannot emulate a reduction in float8, which only some GPUs have")
    return None


def _is_contiguous(tensor: Tensor) -> bool:
    other_format = DENSE_FORMATS.get(tensor.dim(), torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=other_format)


def _claim_gpu(group: Any, tensor: Tensor) -> None:
    gpu = visible_gpus()[place_of(tensor)]
    owner, own = _first_claimant(group.group_name, gpu, group.rank()), group.rank()
    if owner != own:
        version = ".".join(map(str, VERSION))
        message = (
            f"NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details), NCCL version {version}\n"
            "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
            f"Duplicate GPU detected : rank {own} and rank {owner} both on CUDA device {gpu}"
        )
        refuse(SharedGpu(dist.DistBackendError(message), tensor, (min(owner, own), max(owner, own))))


class _Claims(dict[tuple[str, int, int], int]):
    """The first rank that used each GPU, by the group's name, the GPU and the rank that asked."""


def _first_claimant(group_name: str, gpu: int, own: int) -> int:
    """Claim a GPU through the group's store, which adds no collective. Return the rank that has it."""
    claims = of_probe(_Claims)
    if (group_name, gpu, own) not in claims:
        store = store_of(group_name)
        key = f"torchsan/{of_probe(Machine).name}/{cast.node()}/{gpu}"
        claims[group_name, gpu, own] = int(store.compare_set(key, "", str(own)))
    return claims[group_name, gpu, own]


def install(patches: Patches, registrations: Registrations) -> None:
    patches.set(torch.cuda.nccl, version=lambda: VERSION)
    if not dist.is_available():
        return
    nccl_groups.install(patches)
    gloo.install(patches)
    if core.current.options.full_size:
        mailbox.install(patches, registrations)
    for name in dispatcher.operator_names():
        if name.startswith("c10d::") and name != "c10d::check_for_nan":
            kernel = _barrier if "barrier" in name else _collective
            registrations.add(name, INNER, functools.partial(kernel, Operator(name)))
