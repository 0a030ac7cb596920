"""Deterministic mode meets a CUDA kernel that has no deterministic form."""

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at
from torchsan.findings import Finding
from torchsan.findings.rules.portability import NONDETERMINISTIC_KERNEL
from torchsan.probe.events.faults import Nondeterministic

ALLOW = "allow it with `torch.use_deterministic_algorithms(True, warn_only=True)`"
ALTERNATIVES = {
    "adaptive_avg_pool2d": "use `avg_pool2d` with a fixed window, or pool to 1 x 1",
    "adaptive_avg_pool3d": "reshape and take a `mean`",
    "adaptive_max_pool2d": "use `max_pool2d` with a fixed window, or `amax`",
    "nll_loss2d": 'pass `reduction="none"` and take the mean yourself',
    "upsample": 'use `mode="nearest"`, or `"bilinear"` without antialiasing',
    "reflection_pad": 'pad with `mode="replicate"` or zeros',
    "median": "`sort`, and take the middle",
}


@on(Nondeterministic)
def nondeterministic(fault: Nondeterministic) -> Finding:
    operation = fault.operation.strip("_")
    kernel = "backward kernel" if fault.forward else "kernel"
    instead = next((way for name, way in ALTERNATIVES.items() if operation.startswith(name)), "compute it on the cpu")
    return finding(
        NONDETERMINISTIC_KERNEL,
        fault.scene,
        f"CUDA has no deterministic {kernel} for `{operation}`, and deterministic algorithms are demanded",
        cause=label_at(fault.forward, f"`{operation}` runs here"),
        symptom="its gradient is refused here" if fault.forward else "refused here",
        fix=f"{instead}, or {ALLOW}",
    )
