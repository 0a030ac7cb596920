"""DataParallel splits a tensor along a dimension that is not the batch."""

import ast

import torch

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import ONE_GPU_WORKS, at_call, unsplit
from torchsan.checks.labels import rewritten, shape_of
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import WRONG_DIMENSION
from torchsan.probe import source
from torchsan.probe.parallel_call import ParallelCall, ParallelFailure, Replica, ReplicasReturned, SequenceInput
from torchsan.probe.rerun import rerun
from torchsan.probe.values import tensors_in

TRANSPOSING = {
    "t",
    "T",
    "mT",
    "transpose",
    "permute",
    "swapaxes",
    "swapdims",
    "movedim",
    "rearrange",
    "einsum",
    "stack",
}
KEEP_WHOLE = "put the batch first in it; if all samples share it, make it a buffer or repeat it once per GPU"


@on(ParallelFailure)
def fails_only_when_split(failure: ParallelFailure) -> Finding | None:
    call, failed = failure.call, failure.failed_replica
    if call.replicas and failed is None:
        return None
    if failed is None and "chunk expects" not in str(failure.error):
        return None
    return None if unsplit(call).error else wrongly_split(call, failed)


def wrongly_split(call: ParallelCall, failed: Replica | None) -> Finding:
    named = [(name, tensor) for name, value in call.named_arguments() for tensor in tensors_in(value)]
    odd = [(name, t) for name, t in named if t.dim() <= call.dim or t.size(call.dim) != call.batch_size]
    name, tensor = (odd or named or [("its input", torch.empty(0))])[0]
    if tensor.dim() <= call.dim:
        message = f"DataParallel cannot split {name}, which has no dimension {call.dim}"
        return at_call(WRONG_DIMENSION, call, message, cause="every tensor is split", fix="pass it as a Python number")
    share = shape_of(tensor.chunk(len(call.device_ids), call.dim)[0])
    found = at_call(
        WRONG_DIMENSION,
        call,
        f"DataParallel splits {name} along dimension {call.dim}, which is not the batch",
        cause=f"{shape_of(tensor)} goes in, and a replica gets {share}",
        failed=failed,
        notes=[ONE_GPU_WORKS],
        fix=KEEP_WHOLE
        if odd
        else "put the batch in the dimension that is split, or choose it with `DataParallel(dim=...)`",
    )
    if not odd and _works_as_one_sample(call):
        _suggest_batch_dimension(call, found)
    return found


def _works_as_one_sample(call: ParallelCall) -> bool:
    args = tuple(
        value.unsqueeze(call.dim) if isinstance(value, torch.Tensor) else value for value in call.arguments.args
    )
    error = rerun(call, call.arguments._replace(args=args)).error
    return error is None or "Expected more than 1 value per channel" in str(error)


def _suggest_batch_dimension(call: ParallelCall, found: Finding) -> None:
    found.fix = "give a single sample a batch dimension"
    written = source.call_at(call.site) if call.site else None
    if written and len(written.args) == 1 and isinstance(written.args[0], ast.Name):
        found.edit = rewritten(call.site, written.args[0], f"{{}}.unsqueeze({call.dim})")
    if any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in call.module.modules()):
        found.notes.append("BatchNorm refuses a batch of one in training mode, so the model must be in `eval()` then")


@on(ReplicasReturned)
def silently_split(returned: ReplicasReturned) -> Finding | None:
    call = returned.call
    return _rows_dropped(call) or _time_split(call)


def _rows_dropped(call: ParallelCall) -> Finding | None:
    """The argument with the fewest chunks sets the number of replicas, and the others' extra chunks are dropped."""
    named = [(name, tensor) for name, value in call.named_arguments() for tensor in tensors_in(value)]
    shares = [replica.arguments.tensors() for replica in call.replicas]
    if not named or any(len(share) != len(named) for share in shares):
        return None
    for position, (name, tensor) in enumerate(named):
        received, given = sum(share[position].size(call.dim) for share in shares), tensor.size(call.dim)
        if received < given and all(
            share[position].size(call.dim) <= -(-given // len(call.device_ids)) for share in shares
        ):
            short_name, short = min(named, key=lambda entry: entry[1].size(call.dim))
            return at_call(
                WRONG_DIMENSION,
                call,
                f"DataParallel drops {given - received} of the {given} rows of {name}",
                cause=f"{short_name} is {shape_of(short)}, which makes chunks for only {len(shares)} of the GPUs",
                fix=f"expand {short_name} to the batch size, or make it a buffer",
            )
    return None


def _time_split(call: ParallelCall) -> Finding | None:
    first = call.replicas[0]
    chunk = next(iter(first.arguments.tensors()), None)
    if chunk is None or len(call.replicas) < 2 or chunk.dim() < 2 or call.dim > 1:
        return None
    steps, samples = chunk.size(call.dim), chunk.size(1 - call.dim)
    for seen in first.sequence_inputs:
        if _time_and_batch(seen) == (steps, samples) and (steps != samples or not _may_transpose(seen)):
            layer = type(seen.layer).__name__
            return at_call(
                WRONG_DIMENSION,
                call,
                f"DataParallel splits the dimension that `{layer}` takes for time",
                cause=f"each replica gets {steps} of the {call.batch_size} steps of every sequence, with no error",
                notes=[f"`{layer}` has batch_first={seen.layer.batch_first}, and DataParallel has dim={call.dim}"],
                fix=f"split the batch instead with `DataParallel(model, dim={1 - call.dim})`, or change `batch_first`",
            )
    return None


def _time_and_batch(seen: SequenceInput) -> tuple[int, int]:
    return (seen.shape[1], seen.shape[0]) if seen.layer.batch_first else (seen.shape[0], seen.shape[1])


def _may_transpose(seen: SequenceInput) -> bool:
    """Where a chunk is square, its shape cannot tell time from batch. Code that swaps no dimensions can."""
    functions = filter(None, (source.enclosing(site, ast.FunctionDef) for site in seen.stack))
    names = {getattr(node, "attr", None) or getattr(node, "id", None) for f in functions for node in ast.walk(f)}
    return not TRANSPOSING.isdisjoint(names)
