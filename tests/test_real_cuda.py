"""On real GPUs a refusal is pieced together from CUDA's error. Here the virtual GPUs supply that error."""

import pytest
import torch
from harness import marked_lines, torchsan, write_script
from torch import nn

from torchsan.probe.faults import Failure, MixedDevices, NumpyOfGpu
from torchsan.probe.real_cuda import recognise


def test_operands_are_found_in_the_traceback(any_gpu):
    layer, batch = nn.Linear(2, 2).cuda(), torch.ones(1, 2)
    with pytest.raises(RuntimeError) as caught:
        layer(batch)
    fault = recognise(Failure.of(caught.value))
    assert isinstance(fault, MixedDevices)
    assert any(operand is batch for operand in fault.operands)


def test_numpy_refusal_is_recognised(any_gpu):
    scores = torch.ones(2).cuda()
    with pytest.raises(TypeError) as caught:
        scores.numpy()
    fault = recognise(Failure.of(caught.value))
    assert isinstance(fault, NumpyOfGpu)
    assert fault.tensor is scores


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no real GPU")
def test_plain_attribute_is_named_on_a_real_gpu(tmp_path):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.offset = torch.ones(3)  # cause
            def forward(self, x):
                return x + self.offset
        Net().cuda()(torch.ones(3).cuda())
    """
    script = write_script(tmp_path, source)
    result = torchsan(tmp_path, "run", script)
    assert "real GPU" in result.stderr.splitlines()[0]
    assert result.rules == ["device/unmoved-attribute"]
    assert {result.report["findings"][0]["cause"]["line"]} == marked_lines(script)
