"""Autograd's other refusals, each traced to the line that made the tensor."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from torchsan.checks.autograd import rewrites
from torchsan.checks.autograd.cuts import INFERENCE, NO_GRAD, facts
from torchsan.checks.autograd.graph import made_at
from torchsan.checks.autograd.no_graph import switch_around
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at
from torchsan.compat.graphs import node_of
from torchsan.findings import Finding
from torchsan.findings.rules.autograd import REFUSED
from torchsan.probe.code.frames import Stack
from torchsan.probe.code.holders import held_tensors
from torchsan.probe.events.faults import Failure


class Refusal(NamedTuple):
    pattern: str
    message: str
    fix: str
    source_of: Callable[[Tensor], Stack] = lambda _: ()
    """The line that made a tensor, if it is of the refused kind. By default the failing line is the cause."""


def _made_in_inference(tensor: Tensor) -> Stack:
    return cut.stack if tensor.is_inference() and (cut := facts(tensor).cut) else ()


REFUSALS = (
    Refusal(
        "Inference tensors cannot be saved|Inplace update to inference tensor|requires_grad=True on inference tensor",
        "a tensor that was made in inference mode is used in training",
        "make it under `torch.no_grad()` instead, or `.clone()` it outside inference mode",
        _made_in_inference,
    ),
    Refusal(
        r"\(graph leaves\) support the deepcopy|Cowardly refusing to serialize non-leaf",
        "a tensor is copied or sent to another process while it has a graph",
        "keep a `.detach()` of it",
        lambda tensor: made_at(node_of(tensor)),
    ),
    Refusal(
        "appears to not have been used in the graph",
        "`autograd.grad` is asked about a tensor that the outputs were not computed from",
        "pass the very tensor that went into the forward pass, and not a slice or a copy; or pass `allow_unused=True`",
    ),
    Refusal(
        "(differentiated Tensors|of the input tensors) does not require grad",
        "`autograd.grad` is asked about a tensor that does not require a gradient",
        "call `requires_grad_()` on it before the forward pass, or leave frozen weights out",
    ),
    Refusal(
        r"numpy\(\) on Tensor that requires grad|only change requires_grad flags of leaf|with out=\.\.\. arg",
        "a tensor that has a graph is used where autograd cannot follow",
        "use a `.detach()` of it",
    ),
    Refusal(
        "implicitly created only for scalar outputs",
        "backward starts from a tensor with more than one element",
        "reduce the loss with `.mean()` or `.sum()`",
    ),
)


@on(Failure)
def refused(failure: Failure) -> Finding | None:
    refusal = next((each for each in REFUSALS if re.search(each.pattern, str(failure.error))), None)
    if refusal is None:
        return None
    scene = failure.scene
    attributes = (held.value for held in held_tensors(scene) if held.key.startswith("."))
    stack = next(filter(None, map(refusal.source_of, itertools.chain(scene.tensors(), attributes))), ())
    cause, switch = label_at(stack, "makes the tensor"), switch_around(stack)
    edits = rewrites.renamed(*switch, INFERENCE, NO_GRAD) if switch else []
    return finding(REFUSED, scene, refusal.message, cause=cause, symptom="is refused", fix=refusal.fix, edits=edits)
