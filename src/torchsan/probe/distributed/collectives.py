"""Log every collective, send and recv before it is entered, whoever makes it, and each wait for one."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import BACKEND_SELECT, Kernel, KeySet, Operator, Registrations
from torchsan.compat.gpus import is_coalescing
from torchsan.compat.interception import hide_from_compiler
from torchsan.compat.internals import BROADCAST_OF_BUFFERS, DDP_SYNC_BUFFERS, at_end_of_backward, is_in_backward
from torchsan.probe import bus, core
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.backends import backend_for
from torchsan.probe.distributed.callers import Callers, find_callers
from torchsan.probe.distributed.rank import Rank
from torchsan.probe.distributed.terms import OPERATORS, terms_of
from torchsan.probe.events.program import Collective
from torchsan.probe.guard import contained, guarded
from torchsan.probe.loop.function_mode import unwatched, unwatched_if_steady
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_among
from torchsan.runlog.ranks import Waited

BELOW = dispatcher.keys_below(BACKEND_SELECT)
C10D_FILE = os.path.join("distributed", "distributed_c10d.py")
WAITED_FOR_IN_CPP = ("buffers", "buckets", "setup")


class _Unawaited:
    def __init__(self) -> None:
        self.calls: weakref.WeakKeyDictionary[dist.Work, tuple[Rank, int]] = weakref.WeakKeyDictionary()
        self.latest: Any = None
        """The latest work handle, kept alive so that the caller gets this same Python object."""


def install(patches: Patches, registrations: Registrations) -> None:
    for name in dispatcher.operator_names():
        operator = Operator(name)
        if operator.namespace == "c10d" and operator.packet in OPERATORS:
            # This key is always on, so it needs no mode, no thread state and no virtual GPU.
            kernel = guarded(functools.partial(_log_and_run, operator), functools.partial(_run, operator))
            kernel.__code__ = kernel.__code__.replace(co_name=operator.packet)  # So that it alone is hidden.
            hide_from_compiler(kernel)  # DDP calls it from C++, which may be within a compiled function.
            registrations.add(name, BACKEND_SELECT, kernel)
    patches.wrap(dist, BROADCAST_OF_BUFFERS, unwatched)  # Else the function mode would see what our kernels do.
    hide_from_compiler(getattr(dist, BROADCAST_OF_BUFFERS))
    patches.wrap(DistributedDataParallel, DDP_SYNC_BUFFERS, unwatched_if_steady)  # It asks each for its version.
    if rank.logs_calls():
        patches.wrap(dist.Work, "wait", _wait)


def _run(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(keys & BELOW, *args, **kwargs)


def _log_and_run(operator: Operator, run: Kernel, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    me, arguments = rank.current(), operator.bound(args, kwargs)
    process_group = dist.ProcessGroup.unbox(arguments["process_group"])
    group = me.group_id(process_group.group_name) if me else None
    tensors = tensors_among(args[:2])
    if me is None or group is None or any(tensor.is_meta for tensor in tensors):
        return run(keys, *args, **kwargs)
    name, callers = OPERATORS[operator.packet][0], find_callers()
    bus.publish(Collective(name, group, role := callers.role, tensors, callers.between))
    if not rank.logs_calls():
        return run(keys, *args, **kwargs)
    backend = backend_for(process_group, tensors)
    group, terms = me.backend_id(group, backend), terms_of(operator.packet, arguments)
    is_blocking = not arguments.get("async_op", True) or role in WAITED_FOR_IN_CPP
    peer, is_queued, connects = arguments.get("dst", arguments.get("src")), False, False
    if peer is not None:
        peer = [me.global_rank(group, peer), 0 if backend == "nccl" else arguments["tag"]]  # NCCL ignores tags.
        is_queued = backend == "nccl" and _is_unbatched(process_group, callers) and me.is_alone()
        connects = is_queued and (group, peer[0]) not in me.peers  # The first call blocks until the peer joins.
        me.peers.add((group, peer[0]))
    with me.group_locks[group] if peer is None else contextlib.nullcontext():
        call = me.issue(group, name, terms, is_blocking or connects, callers, peer, is_queued)
        result = run(keys, *args, **kwargs)
    if role == "gradients" and is_in_backward():
        at_end_of_backward(functools.partial(_log_wait, me, call))
    elif not is_blocking and (work := result[-1] if isinstance(result, tuple) else result) is not None:
        unawaited = core.of_probe(_Unawaited)
        unawaited.latest = unboxed = dist.Work.unbox(work)
        if unboxed is not None:
            unawaited.calls[unboxed] = me, call
    return result


def _is_unbatched(group: Any, callers: Callers) -> bool:
    """Whether this send or recv is known to stand alone. One that comes from C++ may be part of a batch."""
    names = {each.f_code.co_name for each in callers.between if each.f_code.co_filename.endswith(C10D_FILE)}
    return not (names.isdisjoint(("isend", "irecv", "recv")) or "batch_isend_irecv" in names or is_coalescing(group))


def _wait(original: Callable[..., bool], work: "dist.Work", /, *args: Any, **kwargs: Any) -> bool:
    unawaited = core.of_probe(_Unawaited)
    issued, unawaited.latest = unawaited.calls.pop(work, None), None
    if issued and not any((*args, *kwargs.values())):  # A wait with a time limit ends by itself.
        _log_wait(*issued)
    return original(work, *args, **kwargs)


@contained
def _log_wait(me: Rank, call: int) -> None:
    if me.is_alone():
        me.write(Waited(call))
