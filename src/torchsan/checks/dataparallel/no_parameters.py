"""A replica asks for its `parameters()`, and has none."""

import ast

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import summary, unsplit
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import NO_PARAMETERS
from torchsan.probe import source
from torchsan.probe.parallel_call import ParallelFailure
from torchsan.probe.scene import Scene

ITERATORS = {"parameters", "named_parameters"}


@on(ParallelFailure)
def no_parameters(failure: ParallelFailure) -> Finding | None:
    failed = failure.failed_replica
    if failed is None or failed.error is None:
        return None
    scene = Scene.of(failed.error)
    innermost = scene.frames[0][1]
    statement = source.enclosing(innermost, ast.stmt)
    names = {node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute)} if statement else set()
    if not (isinstance(failed.error, StopIteration) or names & ITERATORS) or unsplit(failure.call).error:
        return None
    return Finding(
        NO_PARAMETERS,
        "`parameters()` is empty in a DataParallel replica",
        cause=label(scene.site or failure.call.site, summary(failed.error)),
        symptom=label(failure.call.site, "runs copies of the module, whose weights are plain attributes"),
        module=scene.path_of(scene.modules[0]) if scene.modules else None,
        fix="take the device and dtype from the input, or from a weight by its name",
    )
