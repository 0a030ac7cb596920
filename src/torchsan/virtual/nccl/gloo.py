"""Make gloo do what NCCL does. What it lacks is run in a form that it has, waited for, and put right."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchsan.compat.internals import finished_work
from torchsan.compat.reductions import boxed_sum, name_of_reduction
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import CollectiveWaited
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_among
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.nccl.nccl_groups import Carriers
from torchsan.virtual.operands import OperatorCall, map_tensors

FLATTENED = ("allgather_", "_allgather_base_", "_reduce_scatter_base_", "reduce_scatter_", "gather_", "scatter_")
MOST_UNAWAITED_SENDS = 256
Rule = Callable[[OperatorCall, Any], Any]


class _Thread(threading.local):
    factor: Any = None
    """The factor of the latest PREMUL_SUM. A kernel gets the reduction without it."""


class _Unawaited(dict[Any, None]):
    """The handles of sends that nobody has waited for, oldest first."""


class Deferred(dict[Any, Callable[[], None]]):
    """For some works, what is left to do when the script waits for them."""


_thread = _Thread()


def carry(call: OperatorCall, group: Any, tensors: list[Tensor], reduction: str | None) -> Any:
    packet = call.operator.packet
    if (carrier := of_probe(Carriers).get(group)) is not None:
        call, group = _with(call, process_group=carrier.boxed()), carrier
    if packet in FLATTENED and all(tensor.is_contiguous() for tensor in tensors):
        call = call.with_tensors(lambda tensor: tensor.detach().view(-1))  # NCCL counts elements, and gloo shapes.
    if any(map(is_float8, tensors)):
        call = call.with_tensors(lambda tensor: tensor.detach().view(torch.uint8))
    if reduction == "PREMUL_SUM":
        call = _as_sum(_premultiplied(call))
    elif reduction == "AVG" and not tensors[0].is_floating_point():
        return _corrected(_as_sum(call), group, lambda total: total.div_(group.size(), rounding_mode="trunc"))
    elif reduction == "SUM" and tensors[0].dtype == torch.bool:
        return _corrected(call, group, lambda count: count.view(torch.uint8).clamp_(max=1))
    return RULES.get(packet, _plain)(call, group)


def is_float8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def reduction_of(call: OperatorCall) -> str | None:
    reduction = call.arguments().get("reduce_op")
    return None if reduction is None else name_of_reduction(reduction)


def work_in(result: Any) -> Any:
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def _with(call: OperatorCall, **changes: Any) -> OperatorCall:
    named = call.operator.named(call.args, {})
    return call._replace(args=tuple(changes.get(schema.name, value) for schema, value in named))


def _as_sum(call: OperatorCall) -> OperatorCall:
    return _with(call, reduce_op=boxed_sum())


def _plain(call: OperatorCall, group: Any) -> Any:
    return call.run()


def _premultiplied(call: OperatorCall) -> OperatorCall:
    factor = float(_thread.factor)
    if "scatter" in call.operator.packet:
        outputs, inputs, *rest = call.args
        return call._replace(args=(outputs, map_tensors(lambda tensor: tensor * factor, inputs), *rest))
    for tensor in call.tensors():
        tensor.mul_(factor)
    return call


def _corrected(call: OperatorCall, group: Any, correct: Callable[[Tensor], object]) -> Any:
    result = RULES.get(call.operator.packet, _plain)(call, group)
    work_in(result).wait()
    if call.arguments().get("root_rank", group.rank()) == group.rank():
        for tensor in tensors_among(call.args[:1]):
            correct(tensor)
    return (result[0], _done(call)) if isinstance(result, tuple) else _done(call)  # A second wait would copy again.


def _reduce(call: OperatorCall, group: Any) -> Any:
    """Reduce a copy on all ranks but the root, since gloo leaves partial results there."""
    return (call if call.arguments()["root_rank"] == group.rank() else call.with_tensors(Tensor.clone)).run()


def _padded(call: OperatorCall, group: Any) -> Any:
    """Pad the ranks' shares to one size, which gloo needs and NCCL does not."""
    (shares,), (own,) = call.args[:2] if call.operator.packet == "allgather_" else call.args[1::-1]
    sizes = [share.numel() for share in shares]
    if len(set(sizes)) < 2 or len(sizes) != group.size() or sizes[group.rank()] != own.numel():
        return call.run()
    padded = call.with_tensors(lambda t: torch.cat([t.flatten(), t.new_zeros(max(sizes) - t.numel())]))
    _, work = padded.run()
    work_in(work).wait()
    for output, received in zip(tensors_among(call.args[:1]), tensors_among(padded.args[:1]), strict=True):
        output.copy_(received[: output.numel()].view_as(output))
    return call.args[0], _done(call)


def _with_future(call: OperatorCall, group: Any) -> Any:
    output, work = call.run()
    if not call.arguments()["async_op"]:
        return output, work
    work_in(work).wait()
    return output, _done(call)


def _all_to_all(call: OperatorCall, group: Any) -> Any:
    outputs, inputs = call.args[:2]
    sent = torch.cat([tensor.flatten() for tensor in inputs])
    sizes = [tensor.numel() for tensor in outputs]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in inputs], group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view_as(output))
    return outputs, _done(call)


def _done(call: OperatorCall) -> Any:
    return finished_work(tensors_among(call.args[:1])).boxed()


def _send(call: OperatorCall, group: Any) -> Any:
    """Send without a tag, as NCCL does, and keep the handle: gloo drops a send whose handle is dropped."""
    work = _with(call, tag=0).run()
    unawaited = of_probe(_Unawaited)
    unawaited[work_in(work)] = None
    if len(unawaited) > MOST_UNAWAITED_SENDS:
        del unawaited[next(iter(unawaited))]
    return work


def _wait(original: Callable[..., bool], work: Any, /, *args: Any, **kwargs: Any) -> bool:
    of_probe(_Unawaited).pop(work, None)
    if finish := of_probe(Deferred).pop(work, None):
        finish()
    streams.publish(CollectiveWaited, work, streams.current_id(state.current))
    return original(work, *args, **kwargs)


def _note_factor(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        reduction: Any = getattr(value, "reduceOp", value)
        if type(reduction).__name__ == "ReduceOp" and reduction == dist.ReduceOp.PREMUL_SUM:
            _, _thread.factor = reduction.__getstate__()
    return original(*args, **kwargs)


RULES: dict[str, Rule] = {
    "reduce_": _reduce,
    "allgather_": _padded,
    "reduce_scatter_": _padded,
    "_reduce_scatter_base_": _with_future,
    "alltoall_": _all_to_all,
    "send": _send,
    "recv_": lambda call, group: _with(call, tag=0).run(),
}


def install(patches: Patches) -> None:
    patches.on_undo(of_probe(_Unawaited).clear)
    patches.wrap(dist.Work, "wait", _wait)
    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name and "__" not in name]:
        patches.wrap(dist.ProcessGroup, name, _note_factor)
