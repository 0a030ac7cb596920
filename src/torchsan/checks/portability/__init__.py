"""Legal on the CPU, but refused, different or known to be defective on CUDA."""

from torchsan.checks.portability import cudnn_rnn, device_assert, known_defect, nondeterministic, refused


def members() -> list[object]:
    return [refused, device_assert.DeviceAsserts, device_assert, nondeterministic, cudnn_rnn, known_defect]
