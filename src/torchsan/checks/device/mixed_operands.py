"""Operands on two devices, for no reason that a more specific rule knows."""

from torchsan.checks.check import on
from torchsan.checks.device.moves import moving, moving_at_use
from torchsan.checks.device.strays import Stray, device_expression, origin_label, stray_in
from torchsan.checks.labels import labels, where
from torchsan.findings import Finding
from torchsan.findings.rules.device import MIXED_OPERANDS
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.tensors.origins import How


@on(MixedDevices)
def mixed_operands(fault: MixedDevices) -> Finding:
    stray = stray_in(fault)
    origin, home = stray.origin, where(stray.partner)
    message = f"{stray.name} is on {where(stray.tensor)}, and meets a tensor on {home}"
    if _crosses_model(stray):
        fix = f"move it where the model goes on: `.to({str(stray.partner.device)!r})`"
        trail = labels(origin_label(origin, "it"))
        return stray.explained(MIXED_OPERANDS, message, cause=None, fix=fix, trail=trail, edits=moving_at_use(stray))
    expression = device_expression(origin, fault.scene, stray.partner.device)
    fixes = {
        How.BATCH: f"move each tensor of the batch to {home}, as in `x = x.to({expression or 'device'})`",
        How.CREATED: f"create it on {home}" if origin.is_direct else None,
        How.MOVED: f"leave it on {home}, or move it there before this use",
    }
    return stray.explained(
        MIXED_OPERANDS,
        message,
        cause=origin_label(origin),
        fix=fixes.get(origin.how) or f"move it to {home} with `.to({expression or 'device'})`",
        edits=moving(stray),
        notes=["what is computed from a tensor stays on its device"] if origin.is_derived else [],
    )


def _crosses_model(stray: Stray) -> bool:
    """Tell whether the stray is an activation of a model that spans both devices. Then a move is missing."""
    if not stray.origin.is_derived or stray.tensor.is_leaf or not stray.scene.modules or not stray.tensor.is_cuda:
        return False
    devices = {parameter.device for parameter in stray.scene.modules[-1].parameters()}
    return {stray.tensor.device, stray.partner.device} <= devices
