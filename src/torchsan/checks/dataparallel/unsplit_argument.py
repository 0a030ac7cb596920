"""An argument with one entry per sample reaches every replica whole."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import ONE_GPU_WORKS, at_call, unsplit
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import UNSPLIT_ARGUMENT
from torchsan.probe.dataparallel import data_parallel
from torchsan.probe.dataparallel.parallel_call import ParallelCall, ParallelFailure, ReplicasReturned
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.tensors.origins import origin_of

AS_TENSOR = "pass it as a tensor, or pass a tensor of row numbers and look the entries up in the replica"
ONE_BY_ONE = "pass its tensors one by one, or in a dict or a NamedTuple"


@on(ParallelFailure, before="dataparallel.vector_loss")
def fails_only_when_split(failure: ParallelFailure) -> Finding | None:
    call = failure.call
    if failure.failed_replica is None:
        return None
    for name, value in _opaque_arguments(call):
        if _is_per_sample(value, call) and not unsplit(call).error:
            return _finding(call, name, value, failed=failure.failed_replica, notes=[ONE_GPU_WORKS])
    return None


@on(MixedDevices, before="dataparallel.pinned")
def hides_its_tensors(fault: MixedDevices) -> Finding | None:
    """Report a batch object whose tensors stay where they are, because scatter cannot look into it."""
    call, replica = data_parallel.running_replica() or (None, None)
    if call is None or replica is None:
        return None
    strays = [origin_of(tensor) for tensor in fault.operands if tensor.get_device() != replica.device]
    for name, value in _opaque_arguments(call):
        if any(origin_of(tensor).shares_source_with(stray) for tensor in _fields(value) for stray in strays):
            symptom = label(fault.scene.site, f"fails on cuda:{replica.device}")
            return _finding(call, name, value, fix=ONE_BY_ONE, symptom=symptom)
    return None


@on(ReplicasReturned)
def read_from_the_start(returned: ReplicasReturned) -> Finding | None:
    call = returned.call
    for replica in call.replicas:
        rows = call.rows(replica.arguments)
        for watched in replica.watched:
            # `zip` takes one entry more than it uses.
            if rows and watched.read_at and not watched.was_exhausted and watched.entries_read in (rows, rows + 1):
                name, value = next(
                    ((n, v) for n, v in _opaque_arguments(call) if _is_per_sample(v, call)), ("a list", [])
                )
                symptom = label(
                    watched.read_at, f"cuda:{replica.device} pairs its samples with the first {rows} entries"
                )
                return _finding(call, name, value, symptom=symptom)
    return None


def _opaque_arguments(call: ParallelCall) -> Iterator[tuple[str, Any]]:
    def within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield from within(f"`{name.strip('`')}[{key!r}]`", item)
        elif isinstance(value, tuple | list) and len(value) != call.batch_size:
            for item in value:
                yield from within(name, item)
        elif not isinstance(value, torch.Tensor | torch.nn.Module | str):
            yield name, value

    for name, value in call.named_arguments():
        yield from within(name, value)


def _fields(value: Any) -> list[torch.Tensor]:
    held = [
        *getattr(value, "__dict__", {}).values(),
        *(getattr(value, s, None) for s in getattr(value, "__slots__", ())),
    ]
    held += value.values() if isinstance(value, Mapping) else ()
    return [field for field in held if isinstance(field, torch.Tensor)]


def _is_per_sample(value: Any, call: ParallelCall) -> bool:
    sized = _fields(value) or [value]
    return any(isinstance(v, Sized) and getattr(v, "ndim", 1) > 0 and len(v) == call.batch_size for v in sized)


def _finding(call: ParallelCall, name: str, value: Any, fix: str = AS_TENSOR, **more: Any) -> Finding:
    message = f"DataParallel does not split {name} with the batch, because it is a `{type(value).__name__}`"
    return at_call(UNSPLIT_ARGUMENT, call, message, cause=f"every replica gets all of {name}", fix=fix, **more)
