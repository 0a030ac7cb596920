"""What the CPU does, and CUDA or its emulation does not."""

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label
from torchsan.findings import Finding
from torchsan.findings.rules.portability import BANNED_UNDER_AUTOCAST, COMPILE_SKIPPED, UNSUPPORTED_DTYPE
from torchsan.probe.faults import BannedInAutocast, MissingKernel
from torchsan.probe.happenings import CompileSkipped


@on(MissingKernel)
def missing_kernel(fault: MissingKernel) -> Finding:
    lack = "" if fault.dtype is None else f" for {fault.dtype} {fault.limit}".rstrip()
    return finding(
        UNSUPPORTED_DTYPE,
        fault.scene,
        f"CUDA has no `{fault.operation.strip('_')}`{lack}",
        cause=None,
        symptom="refused on a GPU",
        fix="compute it in float32 or float64, and convert the result back" if lack else "compute it on the cpu",
    )


@on(BannedInAutocast)
def banned_in_autocast(fault: BannedInAutocast) -> Finding:
    return finding(
        BANNED_UNDER_AUTOCAST,
        fault.scene,
        f"CUDA autocast refuses `{fault.operation}`, whatever the dtype of its inputs",
        cause=None,
        symptom="runs under autocast",
        fix="drop the sigmoid, and use `BCEWithLogitsLoss` or `binary_cross_entropy_with_logits`",
    )


@on(CompileSkipped)
def compile_skipped(skipped: CompileSkipped) -> Finding:
    return Finding(
        COMPILE_SKIPPED,
        "`torch.compile` runs eagerly on virtual GPUs",
        cause=label(skipped.scene.site, "checked, but not compiled"),
        fix="to try the compiler, run on the CPU with --gpus 0, or on real GPUs",
        subject="compile",
    )
