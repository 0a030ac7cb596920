"""Legal on the CPU, but refused or different on CUDA."""

from torchsan.findings.rule import Rule, Severity

UNSUPPORTED_DTYPE = Rule(
    "portability/unsupported-dtype",
    Severity.ERROR,
    "CUDA has no kernel for this operation and dtype",
    "The CPU multiplies integer matrices, and CUDA does not. float64 holds every integer up to 2**53 exactly.",
    wrong="paths = adjacency @ adjacency",
    right="paths = (adjacency.double() @ adjacency.double()).long()",
)
BANNED_UNDER_AUTOCAST = Rule(
    "portability/banned-under-autocast",
    Severity.ERROR,
    "CUDA autocast refuses this operation",
    "The gradient of binary cross-entropy on probabilities does not fit in float16, so CUDA autocast refuses the "
    "operation, even for float32 inputs. The form that takes logits is safe.",
    wrong="F.binary_cross_entropy(logits.sigmoid(), targets)",
    right="F.binary_cross_entropy_with_logits(logits, targets)",
)
COMPILE_SKIPPED = Rule(
    "portability/compile-skipped",
    Severity.NOTE,
    "`torch.compile` runs eagerly on virtual GPUs",
    "Compiled CUDA code needs a real GPU. The script runs uncompiled and is checked as usual, so graph breaks and "
    "compiler errors do not show. With `--gpus 0` it compiles for the CPU.",
    wrong="torchsan run --gpus 1 train.py  # Says nothing about the compiler.",
    right="torchsan run --gpus 0 train.py --device cpu",
)
