"""An argument that the host reads itself is on a GPU."""

from torchsan.checks.check import on
from torchsan.checks.device.moves import operand_at
from torchsan.checks.device.strays import origin_label
from torchsan.checks.edits import suffixed
from torchsan.checks.labels import finding, labels, where
from torchsan.findings import Finding
from torchsan.findings.rules.device import MUST_BE_ON_CPU
from torchsan.probe.dataparallel import data_parallel
from torchsan.probe.events.faults import NeedsCpu
from torchsan.probe.tensors.origins import origin_of


@on(NeedsCpu)
def must_be_on_cpu(fault: NeedsCpu) -> Finding:
    origin, is_pinning = origin_of(fault.tensor), fault.is_pinning
    in_replica = data_parallel.running_replica() is not None
    # Lengths that were computed on the GPU, or scattered there, came by no mistake. They need a `.cpu()`.
    is_misplaced = is_pinning or not (origin.is_derived or in_replica)
    site, operand = fault.scene.site, None if is_pinning else operand_at(fault.scene, fault.tensor)
    return finding(
        MUST_BE_ON_CPU,
        fault.scene,
        f"{fault.what} must be on the cpu, not on {where(fault.tensor)}",
        cause=origin_label(origin) if is_misplaced else None,
        trail=[] if is_misplaced else labels(origin_label(origin, "the tensor")),
        symptom="only cpu tensors can be pinned" if is_pinning else "the host reads this argument itself",
        notes=["DataParallel moves every tensor argument to the replica's GPU"] if in_replica else [],
        fix="keep the data on the cpu, or do without `pin_memory`" if is_pinning else "pass it with `.cpu()`",
        edits=suffixed(site, operand, ".cpu()") if site and operand else [],
    )
