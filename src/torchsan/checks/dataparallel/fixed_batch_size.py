"""The module takes the batch size from a setting, and a replica gets only a share of the batch."""

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import ONE_GPU_WORKS, at_call, unsplit
from torchsan.checks.labels import label, labels
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import FIXED_BATCH_SIZE
from torchsan.probe.dataparallel.parallel_call import ParallelFailure
from torchsan.probe.dataparallel.rerun import rerun


@on(ParallelFailure, before="dataparallel.wrong_dimension")
def fixed_batch_size(failure: ParallelFailure) -> Finding | None:
    call, failed = failure.call, failure.failed_replica
    tensors = call.arguments.tensors()
    is_one_batch = all(tensor.dim() > call.dim and tensor.size(call.dim) == call.batch_size for tensor in tensors)
    if failed is None or not is_one_batch or max((tensor.dim() for tensor in tensors), default=0) < 2:
        return None
    other_sizes = {size for tensor in failed.arguments.tensors() for size in tensor.shape}
    if call.batch_size in other_sizes or unsplit(call).error:
        return None
    site = next((site for site, sizes in rerun(call, failed.arguments).sizes_given if call.batch_size in sizes), None)
    if site is None:
        return None
    rows = call.rows(failed.arguments)
    return at_call(
        FIXED_BATCH_SIZE,
        call,
        f"the module expects all {call.batch_size} rows of the batch, and a replica gets {rows}",
        cause=f"splits the batch of {call.batch_size} between the GPUs",
        failed=failed,
        trail=labels(label(site, f"uses the size {call.batch_size}, whatever the input")),
        notes=[ONE_GPU_WORKS],
        fix=f"take the batch size from the input, as in `x.size({call.dim})`",
    )
