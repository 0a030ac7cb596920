"""DataParallel splits a tensor along a dimension that is not the batch."""

import weakref

import torch
from torch import nn

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import ONE_GPU_WORKS, at_call, unsplit
from torchsan.checks.edits import insert
from torchsan.checks.labels import shape_of
from torchsan.compat.internals import BatchNorm
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import WRONG_DIMENSION
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel.parallel_call import (
    ParallelCall,
    ParallelFailure,
    Replica,
    ReplicasReturned,
    SequenceInput,
)
from torchsan.probe.dataparallel.rerun import rerun
from torchsan.probe.values import tensors_in

KEEP_WHOLE = "put the batch first in it; if all samples share it, make it a buffer or repeat it once per GPU"


@on(ParallelFailure, before="dataparallel.wrapped_attribute portability.device_assert")
def fails_only_when_split(failure: ParallelFailure) -> Finding | None:
    call, failed = failure.call, failure.failed_replica
    if failed is None and (call.replicas or "chunk expects" not in str(failure.error)):
        return None
    return None if unsplit(call).error else wrongly_split(call, failed, failure.scene)


def wrongly_split(call: ParallelCall, failed: Replica | None, scene: Scene) -> Finding:
    named = _named_tensors(call)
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
        _suggest_batch_dimension(call, found, scene)
    return found


def _named_tensors(call: ParallelCall) -> list[tuple[str, torch.Tensor]]:
    return [(name, tensor) for name, value in call.named_arguments() for tensor in tensors_in(value)]


def _works_as_one_sample(call: ParallelCall) -> bool:
    args = tuple(
        value.unsqueeze(call.dim) if isinstance(value, torch.Tensor) else value for value in call.arguments.args
    )
    error = rerun(call, call.arguments._replace(args=args)).error
    return error is None or "Expected more than 1 value per channel" in str(error)


def _suggest_batch_dimension(call: ParallelCall, found: Finding, scene: Scene) -> None:
    found.fix = "give a single sample a batch dimension"
    site, given = call.site, call.arguments.tensors()
    if site and len(given) == 1 and (written := source.call_at(site)) and (frame := scene.frame_running(site.code)):
        for argument in written.args:
            if source.value_of(argument, frame) is given[0]:
                found.edits = insert(site, source.end_of(argument), f".unsqueeze({call.dim})")
    if any(isinstance(module, BatchNorm) for module in call.module.modules()):
        found.notes.append("BatchNorm refuses a batch of one in training mode, so the model must be in `eval()` then")


@on(ReplicasReturned)
def rows_dropped(returned: ReplicasReturned) -> Finding | None:
    """Report the chunks that get no replica: the argument with the fewest chunks sets the number of replicas."""
    call = returned.call
    named = _named_tensors(call)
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


class TimeSplit:
    """Finds a split along the dimension that a recurrent or attention layer takes for time, which raises nothing."""

    def __init__(self) -> None:
        self._compared: weakref.WeakKeyDictionary[nn.Module, set[object]] = weakref.WeakKeyDictionary()

    @on(ReplicasReturned)
    def returned(self, returned: ReplicasReturned) -> Finding | None:
        call, first = returned.call, returned.call.replicas[0]
        chunk = next(iter(first.arguments.tensors()), None)
        if chunk is None or len(call.replicas) < 2 or chunk.dim() < 2 or call.dim > 1 or rows_dropped(returned):
            return None
        steps, samples = chunk.size(call.dim), chunk.size(1 - call.dim)
        suspects = [at for at, seen in enumerate(first.sequence_inputs) if _time_and_batch(seen) == (steps, samples)]
        if suspects and core.current.options.is_rehearsal:
            compared, key = self._compared.setdefault(call.module, set()), (call.dim, steps == samples, *suspects)
            if key in compared:
                return None
            compared.add(key)
            suspects = _confirmed(call, suspects, samples, is_square=steps == samples)
        elif steps == samples:
            return None  # The shape of a square chunk cannot tell time from batch.
        if not suspects:
            return None
        layer = first.sequence_inputs[suspects[0]].layer
        name = type(layer).__name__
        return at_call(
            WRONG_DIMENSION,
            call,
            f"DataParallel splits the dimension that `{name}` takes for time",
            cause=f"each replica gets {steps} of the {call.batch_size} steps of every sequence, with no error",
            notes=[f"`{name}` has batch_first={layer.batch_first}, and DataParallel has dim={call.dim}"],
            fix=f"split the batch instead with `DataParallel(model, dim={1 - call.dim})`, or change `batch_first`",
        )


def _confirmed(call: ParallelCall, suspects: list[int], samples: int, *, is_square: bool) -> list[int]:
    """Keep the layer calls that get longer sequences in the unsplit call, and make something else of their end.

    Only these layers are compared. Dropout, BatchNorm and a loss per replica make a correct model's outputs differ.
    """
    with torch.no_grad():
        unsplit_run = rerun(call, call.arguments, _without_noise)
        whole = unsplit_run.sequence_inputs
        if unsplit_run.lacks_input_hooks or len(whole) <= suspects[0]:
            return [] if is_square else suspects
        longer = [at for at in suspects if at < len(whole) and _time_and_batch(whole[at]) == (call.batch_size, samples)]
        last = rerun(call, call.replicas[-1].arguments, _without_noise).sequence_inputs if longer else []
        return [at for at in longer if at >= len(last) or not _needs_no_context(whole[at], last[at])]


def _without_noise(module: nn.Module) -> None:
    """Put torch's own layers in eval mode. The user's stay as they are, so that they take the same branches."""
    if type(module).__module__.startswith("torch.nn."):
        module.training = False


def _needs_no_context(whole: SequenceInput, last: SequenceInput) -> bool:
    """Tell whether the last replica's steps come out as in the unsplit call, as with attention to a fixed memory."""
    full, part = (tensors_in(seen.output)[0].movedim(int(bool(seen.layer.batch_first)), 0) for seen in (whole, last))
    end = full[-len(part) :]
    # Steps that are all alike, as from dummy data, would agree under any split.
    is_constant = torch.allclose(full, full[:1], rtol=1e-4, atol=1e-6)
    return not is_constant and end.shape == part.shape and torch.allclose(end, part, rtol=1e-4, atol=1e-6)


def _time_and_batch(seen: SequenceInput) -> tuple[int, int]:
    return (seen.shape[1], seen.shape[0]) if seen.layer.batch_first else (seen.shape[0], seen.shape[1])
