"""Legal on the CPU, but refused, different or known to be defective on CUDA."""

from torchsan.checks.portability import refused


def members() -> list[object]:
    return [refused]
