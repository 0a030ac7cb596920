"""What the CPU does, and CUDA or its emulation does not."""

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label, name_of
from torchsan.findings import Finding
from torchsan.findings.rules.portability import (
    BANNED_UNDER_AUTOCAST,
    COMPILE_SKIPPED,
    LIBRARY_STOOD_IN,
    NO_ATTENTION_BACKEND,
    REFUSED_BY_NCCL,
    UNSUPPORTED_DTYPE,
)
from torchsan.probe.events.faults import BannedInAutocast, MissingKernel, NoAttentionBackend, RefusedByNccl
from torchsan.probe.events.program import CompileSkipped, StoodIn

NCCL_LACKS = {
    "strided": ("is given {}, which is not contiguous", "pass a `.contiguous()` copy, and read the result from that"),
    "sparse": ("is given {}, which is sparse", "use dense tensors and `sparse=False`, or a gloo group"),
    "int16": ("has no int16, the dtype of {}", "convert it to int32"),
    "bitwise": ("has no bitwise reductions", "for flags, use `ReduceOp.MIN` as AND and `ReduceOp.MAX` as OR"),
    "any source": ("cannot receive from whichever rank sends", "name the sender with `src`"),
}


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


@on(NoAttentionBackend)
def no_attention_backend(fault: NoAttentionBackend) -> Finding:
    return finding(
        NO_ATTENTION_BACKEND,
        fault.scene,
        "none of the attention backends that are switched on can take this call",
        cause=None,
        symptom="CUDA has no kernel to run",
        notes=fault.reasons,
        fix="meet one backend's needs, or leave `SDPBackend.MATH` switched on",
    )


@on(RefusedByNccl)
def refused_by_nccl(fault: RefusedByNccl) -> Finding:
    lack, fix = NCCL_LACKS[fault.trait]
    name = "" if fault.tensor is None else name_of(fault.tensor, fault.scene)
    message = f"NCCL {lack.format(name)}"
    return finding(REFUSED_BY_NCCL, fault.scene, message, cause=None, symptom="refused by NCCL", fix=fix)


@on(StoodIn)
def stood_in(library: StoodIn) -> Finding:
    return Finding(
        LIBRARY_STOOD_IN,
        f"{library.name} runs through {library.instead} on virtual GPUs",
        cause=label(library.scene.site, "checked, but not with its own kernels"),
        fix="to try its own kernels, run on real GPUs",
        subject=library.name,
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
