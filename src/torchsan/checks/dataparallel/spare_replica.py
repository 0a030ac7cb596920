"""Keyword arguments start a replica for which the batch has no chunk."""

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import at_call
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import SPARE_REPLICA
from torchsan.probe.dataparallel.parallel_call import ParallelFailure


@on(ParallelFailure, before="dataparallel.batchnorm_single_sample")
def spare_replica(failure: ParallelFailure) -> Finding | None:
    call, failed = failure.call, failure.failed_replica
    if failed is None or failed.arguments.args or not call.arguments.args:
        return None
    fed = sum(bool(replica.arguments.args) for replica in call.replicas)
    return at_call(
        SPARE_REPLICA,
        call,
        f"the replica on cuda:{failed.device} is called with keyword arguments alone",
        cause=(
            f"a batch of {call.batch_size} makes {fed} chunks, and the keyword arguments "
            f"go to {len(call.replicas)} GPUs"
        ),
        failed=failed,
        fix="pass them all by position or all by keyword, or drop the short batch with `drop_last=True`",
    )
