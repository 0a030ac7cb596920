"""Errors that come from activation checkpointing, and DDP's parameter that is ready twice."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from torchsan.checks.autograd import rewrites
from torchsan.checks.autograd.graph import made_at, nodes_of
from torchsan.checks.autograd.writes import Built, note_building
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label, label_at, labels
from torchsan.compat.graphs import CheckpointFrame
from torchsan.findings import Finding, Rule
from torchsan.findings.rules.autograd import READY_TWICE, RECOMPUTATION_DIFFERS, REFUSED
from torchsan.probe import core
from torchsan.probe.code.frames import variables_of
from torchsan.probe.distributed.wrappers import all_wrapped
from torchsan.probe.events.faults import Failure
from torchsan.probe.loop.births import birth_of
from torchsan.probe.loop.calls import tell
from torchsan.probe.loop.modules import Assignments
from torchsan.probe.patches import Patches

TWICE = re.compile(r"(?s)Expected to mark a variable ready only once(?:.*Parameter at index (\d+))?")
NOT_WITH_GRAD = "torch.utils.checkpoint is incompatible with .grad()"


@on(Failure)
def recomputation_differs(failure: Failure) -> Finding | None:
    if not isinstance(failure.error, CheckpointError):
        return None
    values = (value for frame, _ in failure.scene.frames for value in variables_of(frame).values())
    stack = next((core.of_probe(Built).get(value, ()) for value in values if type(value) is CheckpointFrame), ())
    inner = (each[: -len(stack)] for each in map(made_at, nodes_of(failure)) if stack and each[-len(stack) :] == stack)
    inside = {site.code for sites in inner for site in sites}
    assigned = (site for sites in core.of_probe(Assignments).values() for site in sites.values())
    state = label(next((site for site in assigned if site.code in inside), None), "changes state", whole_statement=True)
    called = label_at(stack, "runs the function again in backward")
    return finding(
        RECOMPUTATION_DIFFERS,
        failure.scene,
        "a checkpointed function saves other tensors when it is recomputed than it did in the forward pass",
        cause=state or called,
        trail=labels(called if state else None),
        symptom="recomputes it",
        fix="decide branches and update state outside the checkpoint, and pass what it needs as arguments",
    )


@on(Failure)
def reentrant_under_grad(failure: Failure) -> Finding | None:
    message = "a reentrant checkpoint cannot be differentiated by `autograd.grad`, or with `inputs`"
    return _blame_reentrant(failure, REFUSED, message) if NOT_WITH_GRAD in str(failure.error) else None


def _blame_reentrant(failure: Failure, rule: Rule, message: str) -> Finding | None:
    node = next((each for each in nodes_of(failure) if each.name() == "CheckpointFunctionBackward"), None)
    stack, fix = made_at(node), "checkpoint with `use_reentrant=False`"
    edits = rewrites.with_value(stack[0], "use_reentrant", "False") if stack else []
    cause = label_at(stack, "runs a backward pass of its own")
    return node and finding(rule, failure.scene, message, cause=cause, symptom="is refused", fix=fix, edits=edits)


@on(Failure)
def ready_twice(failure: Failure) -> Finding | None:
    if not (twice := TWICE.search(str(failure.error))):
        return None
    nodes, models = nodes_of(failure), [module for each in all_wrapped() if (module := each.module()) is not None]
    trained = [pair for model in models[:1] for pair in model.named_parameters() if pair[1].requires_grad]
    name, weight = dict(enumerate(trained)).get(int(twice[1] or -1) if len(models) == 1 else -1, ("", None))
    message = f"DDP gets the gradient of {f'`{name}`' if name else 'a parameter'} twice in one step"
    if reentrant := _blame_reentrant(failure, READY_TWICE, message):
        return reentrant
    users = (node for node in nodes if any(getattr(each, "variable", 0) is weight for each, _ in node.next_functions))
    birth = birth_of(next(users, None))
    if birth and birth.used_by:
        cause, fix = label_at(birth.used_by.stack, "the first of two passes"), "add the losses up, for one pass"
    else:
        cause = label_at(birth.stack if birth else (), "uses it where DDP does not look for it")
        fix = "use it inside the wrapped module's `forward`, and return what is computed from it"
    return finding(READY_TWICE, failure.scene, message, cause=cause, symptom="is refused", fix=fix)


def _apply(original: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
    result = original(kind, *args, **kwargs)
    if core.current.episode.pace:
        tell(kind.__name__, args, kwargs, result)
    return result


def install(patches: Patches) -> None:
    """Note the line of each checkpoint, and of each autograd Function, as which a reentrant one runs."""
    patches.wrap(CheckpointFrame, "__init__", note_building)
    patches.wrap(torch.autograd.Function, "apply", _apply)
