"""An optimizer's state was placed before its parameters moved."""

import ast

import torch

from torchsan.checks.check import on
from torchsan.checks.edits import after_statement
from torchsan.checks.labels import finding, label, labels, where
from torchsan.compat.internals import tree_leaves
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.device import OPTIMIZER_STATE
from torchsan.probe.code import source
from torchsan.probe.code.frames import Site, variables_of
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
        edits=_reloaded(fault, optimizer, origin_of(parameter).site),
    )


def _reloaded(fault: MixedDevices, optimizer: torch.optim.Optimizer, move: Site | None) -> list[Edit]:
    """Load the state again after the move, which puts it beside the parameters."""
    frame, statement = move and fault.scene.frame_running(move.code), move and source.enclosing(move, ast.stmt)
    name = next((name for name, value in variables_of(frame).items() if value is optimizer), None) if frame else None
    if move is None or statement is None or name is None:
        return []
    return after_statement(move, statement, f"{name}.load_state_dict({name}.state_dict())")
