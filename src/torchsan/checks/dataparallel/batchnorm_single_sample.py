"""BatchNorm in training mode gets one sample in a replica."""

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import at_call
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import BATCHNORM_SINGLE_SAMPLE
from torchsan.probe.dataparallel.parallel_call import ParallelFailure

ONE_VALUE = "Expected more than 1 value per channel when training"


@on(ParallelFailure, before="dataparallel.unsplit_argument")
def single_sample(failure: ParallelFailure) -> Finding | None:
    call, failed = failure.call, failure.failed_replica
    if ONE_VALUE not in str(failure.error) or (failed and call.rows(failed.arguments) != 1):
        return None
    if call.batch_size == 1:
        return at_call(
            BATCHNORM_SINGLE_SAMPLE,
            call,
            "the model is in training mode, where BatchNorm cannot normalise a batch of one sample",
            cause="a batch of one",
            failed=failed,
            notes=["this fails on one GPU and on a CPU too; in `eval()` mode BatchNorm uses its running statistics"],
            fix="to predict, call `model.eval()` first; to train, use larger batches and `drop_last=True`",
        )
    if failed is None:
        return None
    shares = " + ".join(str(call.rows(replica.arguments)) for replica in call.replicas)
    return at_call(
        BATCHNORM_SINGLE_SAMPLE,
        call,
        f"the replica on cuda:{failed.device} gets a single sample, which BatchNorm cannot normalise",
        cause=f"a batch of {call.batch_size} is split into {shares}",
        failed=failed,
        fix=f"use a multiple of {len(call.device_ids)} with at least two samples per GPU, and `drop_last=True`",
    )
