"""What a node saved for backward has been changed."""

import re
from collections.abc import Iterable

from torch import Tensor

from torchsan.checks.autograd import rewrites
from torchsan.checks.autograd.graph import made_at, refusing
from torchsan.checks.autograd.writes import Writes
from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at, labels, shape_of
from torchsan.findings import Finding
from torchsan.findings.rules.autograd import MODIFIED_IN_PLACE
from torchsan.probe import core
from torchsan.probe.distributed.wrappers import all_wrapped
from torchsan.probe.events.faults import Failure
from torchsan.probe.loop.optimizers import parameters_of
from torchsan.probe.tensors.origins import storages_of

MODIFIED = re.compile(r"modified by an inplace operation: .*is at version (\d+); expected version (\d+)")


@on(Failure)
def modified_in_place(failure: Failure) -> Finding | None:
    if not (versions := MODIFIED.search(str(failure.error))):
        return None
    writes, now, expected = core.of_episode(Writes), int(versions[1]), int(versions[2])
    node, tensor = next(refusing(failure), (None, None))
    # A node that wrote into a view hides what it saved. Then the latest write that ended at this version will do.
    known = [each for each in reversed(writes.recent) if each.version == now] if tensor is None else writes.to(tensor)
    write = next((each for each in known if expected < each.version <= now), None)
    step = next((at for optimizer, at in writes.steps.items() if _is_among(tensor, parameters_of(optimizer))), ())
    models = ((each.stack, module) for each in all_wrapped() if (module := each.module()) is not None)
    ddp = next((at for at, module in models if _is_among(tensor, module.buffers())), ())
    saved, stack, edits = made_at(node), write.stack if write else (), []
    message = f"a {'' if tensor is None else f'{shape_of(tensor)} '}tensor is changed after it was saved for backward"
    fix = "compute a new tensor instead, or write into a `.clone()`"
    if step and not (write and write.is_attached and write.version == expected + 1):
        stack, message = step, "an optimizer's step changes weights that a later backward pass still needs"
        fix = "run every backward pass before the step, or compute the later loss after it"
        edits = rewrites.computed_again(saved, failure.scene.stack)
    elif ddp and not write:
        stack, message = ddp, "before a second forward pass, DDP overwrites buffers that the first has saved"
        fix = "pass `broadcast_buffers=False`, use SyncBatchNorm, or make one forward pass of the joined inputs"
    elif stack:
        edits = rewrites.out_of_place(stack[0], may_clone=not saved or saved[0].line != stack[0].line)
    changed, needed = label_at(stack, "changes it in place"), label_at(saved, "saves it for backward")
    cause, trail = changed or needed, labels(needed if changed else None)
    scene, symptom = failure.scene, "needs the old values"
    return finding(MODIFIED_IN_PLACE, scene, message, cause=cause, trail=trail, symptom=symptom, fix=fix, edits=edits)


def _is_among(tensor: Tensor | None, others: Iterable[Tensor]) -> bool:
    storage = None if tensor is None else next(storages_of(tensor), None)
    return any(each is storage for other in others for each in storages_of(other))
