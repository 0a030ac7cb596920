"""A loss computed in the replicas comes back as a vector."""

import re

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import summary
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import VECTOR_LOSS
from torchsan.probe.events.faults import Failure
from torchsan.probe.tensors.origins import How, origin_of

NEEDS_ONE_NUMBER = re.compile(
    r"only for scalar outputs|cannot be converted to Scalar|only one element tensors|more than one value is ambiguous"
    r"|unsupported format string passed to Tensor|doesn't match the broadcast shape"
)


@on(Failure, before="dataparallel.ungatherable_output autograd.refused")
def vector_loss(failure: Failure) -> Finding | None:
    if not NEEDS_ONE_NUMBER.search(str(failure.error)):
        return None
    for tensor in failure.scene.tensors():
        origin = origin_of(tensor)
        if origin.how is How.GATHERED and origin.was_scalar and tensor.dim() == 1:
            return Finding(
                VECTOR_LOSS,
                f"DataParallel returns a vector of {len(tensor)} values where the module returns one number",
                cause=label(origin.site, "each replica's scalar becomes one element"),
                symptom=label(failure.scene.site, summary(failure.error)),
                fix="reduce it with `.mean()`, or with `.sum()` if each replica sums",
            )
    return None
