"""An optimizer's state was placed before its parameters moved."""

import torch

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label, labels, where
from torchsan.compat.internals import tree_leaves
from torchsan.findings import Finding
from torchsan.findings.rules.device import OPTIMIZER_STATE
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.loop.optimizers import history_of
from torchsan.probe.tensors.origins import origin_of


@on(MixedDevices, before="dataparallel.unsplit_argument")
def optimizer_state(fault: MixedDevices) -> Finding | None:
    for optimizer in fault.scene.selves(torch.optim.Optimizer):
        for parameter, state in optimizer.state.items():
            for tensor in tree_leaves(state):
                is_refused = any(tensor is operand for operand in fault.operands)
                if is_refused and isinstance(parameter, torch.Tensor) and tensor.device != parameter.device:
                    return _finding(fault, optimizer, parameter, tensor)
    return None


def _finding(
    fault: MixedDevices, optimizer: torch.optim.Optimizer, parameter: torch.Tensor, state: torch.Tensor
) -> Finding:
    placement = history_of(optimizer).placement
    site = placement.stack[0] if placement and placement.stack else None
    verb = "loads" if placement and placement.by == "load_state_dict" else "creates"
    return finding(
        OPTIMIZER_STATE,
        fault.scene,
        f"the state of `{type(optimizer).__name__}` is on {where(state)}, and its parameters are on {where(parameter)}",
        cause=label(site, f"{verb} the state beside the parameters, which are then on {where(state)}"),
        trail=labels(label(origin_of(parameter).site, "moves the parameters, and not the state")),
        symptom="the step needs both on one device",
        fix="move the model first, or after moving it call `optimizer.load_state_dict(optimizer.state_dict())`",
    )
