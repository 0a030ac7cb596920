"""GradScaler refuses gradients in half precision."""

import torch
from torch.optim import Optimizer

from torchsan.checks.autograd import rewrites
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at
from torchsan.compat.internals import no_torch_function
from torchsan.findings import Finding
from torchsan.findings.rules.autograd import HALF_GRADIENTS
from torchsan.probe import core
from torchsan.probe.code import source
from torchsan.probe.code.frames import user_stack, variables_of
from torchsan.probe.core import When
from torchsan.probe.events.faults import Failure, MissingKernel
from torchsan.probe.events.loop import Traced
from torchsan.probe.loop.optimizers import history_of, parameters_of
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import storage_of

HALF = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


@on(Traced, when=When.FIRST)
def note_cast(call: Traced) -> None:
    """Note where what may be a weight became float16 or bfloat16, and hand that on through copies and moves."""
    if call.module is None and isinstance(made := call.result, torch.Tensor) and not core.steps_done():
        with no_torch_function():
            if made.dtype in HALF and made.is_leaf and not (facts := facts_of(storage_of(made))).halved:
                alike = (each for each in call.args[:1] if isinstance(each, torch.Tensor) and each.dtype is made.dtype)
                facts.halved = next((facts_of(storage_of(each)).halved for each in alike), ()) or user_stack()


@on(Failure, MissingKernel, before="portability.refused")
def half_gradients(failure: Failure | MissingKernel) -> Finding | None:
    dtype = torch.bfloat16 if isinstance(failure, MissingKernel) and "unscale" in failure.operation else torch.float16
    if dtype is torch.float16 and "Attempting to unscale FP16 gradients" not in str(failure.error):
        return None
    values = (value for frame, _ in failure.scene.frames for value in variables_of(frame).values())
    if (optimizer := next((value for value in values if issubclass(type(value), Optimizer)), None)) is None:
        return None
    halves = [each for each in parameters_of(optimizer) if each.dtype is dtype and each.grad is not None]
    stack, edits = next((facts_of(storage_of(each)).halved for each in halves), ()), []
    for site in stack[:1]:
        edits = rewrites.renamed(site, source.call_at(site), "half" if dtype is torch.float16 else "bfloat16", "float")
        edits += [
            edit for name in ("dtype", "torch_dtype") for edit in rewrites.with_value(site, name, "torch.float32")
        ]
    cause = label_at(stack, f"makes them {HALF[dtype]}") or label_at(history_of(optimizer).created, "is given them")
    weights = f"{len(halves)} of the optimizer's weights are {HALF[dtype]}"
    message = f"{weights}, and GradScaler cannot unscale their gradients"
    fix = "keep what is trained in float32, and cast only frozen parts; autocast does the rest"
    fix += ". Or train in bfloat16, which needs no scaler" * (dtype is torch.bfloat16)
    return finding(HALF_GRADIENTS, failure.scene, message, cause=cause, symptom="unscales them", fix=fix, edits=edits)
