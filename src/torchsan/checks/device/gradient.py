"""A gradient is on another device than its tensor."""

from torchsan.checks.check import on
from torchsan.checks.device.strays import device_expression, origin_label
from torchsan.checks.edits import with_device
from torchsan.checks.labels import finding, where
from torchsan.findings import Finding
from torchsan.findings.rules.device import GRADIENT_ON_WRONG_DEVICE
from torchsan.probe.events.faults import MisplacedGradient
from torchsan.probe.tensors.origins import origin_of


@on(MisplacedGradient)
def misplaced_gradient(fault: MisplacedGradient) -> Finding:
    origin = origin_of(fault.gradient)
    return finding(
        GRADIENT_ON_WRONG_DEVICE,
        fault.scene,
        f"a gradient on {where(fault.gradient)} is given for a tensor on {fault.expected}",
        cause=origin_label(origin),
        symptom="autograd moves only 0-dim gradients",
        fix=f"put the gradient on {fault.expected}",
        edits=with_device(origin, device_expression(origin, fault.scene, fault.expected)),
    )
