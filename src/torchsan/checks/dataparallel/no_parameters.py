"""A replica asks for its `parameters()`, and has none."""

from torch import nn

from torchsan.checks.check import on
from torchsan.checks.dataparallel.calls import summary, unsplit
from torchsan.checks.labels import label
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import NO_PARAMETERS
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel.parallel_call import ParallelFailure
from torchsan.probe.dataparallel.rerun import rerun


@on(ParallelFailure, before="dataparallel.spare_replica")
def no_parameters(failure: ParallelFailure) -> Finding | None:
    """Report a replica's error if one GPU raises the same kind once its `parameters()` are hidden, and none before."""
    call, failed = failure.call, failure.failed_replica
    if failed is None or failed.error is None or unsplit(call).error:
        return None
    if not isinstance(rerun(call, call.arguments, _hide_parameters).error, type(failed.error)):
        return None
    scene = Scene.of(failed.error)
    return Finding(
        NO_PARAMETERS,
        "`parameters()` is empty in a DataParallel replica",
        cause=label(scene.site or call.site, summary(failed.error)),
        symptom=label(call.site, "runs copies of the module, whose weights are plain attributes"),
        module=scene.module_path,
        fix="take the device and dtype from the input, or from a weight by its name",
    )


def _hide_parameters(module: nn.Module) -> None:
    vars(module)["named_parameters"] = lambda *_, **__: iter(())
