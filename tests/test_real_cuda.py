"""On real GPUs a refusal is pieced together from CUDA's error. Here the virtual GPUs supply that error."""

import pytest
import torch
from harness import marked_lines, torchsan, write_script
from torch import nn

from torchsan.probe.cuda.real_cuda import recognise
from torchsan.probe.events import faults
from torchsan.probe.events.faults import Failure, MixedDevices, NumpyOfGpu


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


def backward_in_eval(g):
    nn.GRU(3, 3).cuda().eval()(g)[0].sum().backward()


def double_backward(g):
    (slope,) = torch.autograd.grad(nn.GRU(3, 3).cuda()(g.requires_grad_())[0].sum(), g, create_graph=True)
    slope.sum().backward()


def median_in_deterministic_mode(g):
    torch.use_deterministic_algorithms(True)
    try:
        g.median(0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda g: g.long() @ g.long(), faults.MissingKernel),
        (lambda g: g.dot(g), Failure),
        (lambda g: nn.GRU(3, 3).cuda()(g[None], g.T[None]), faults.StridedRnnState),
        (backward_in_eval, faults.RnnBackwardInEval),
        (double_backward, faults.RnnDoubleBackward),
        (median_in_deterministic_mode, faults.Nondeterministic),
    ],
)
def test_kernels_refusal_is_recognised(any_gpu, fail, kind):
    with pytest.raises(RuntimeError) as caught:
        fail(torch.ones(3, 3, device="cuda"))
    assert type(recognise(Failure.of(caught.value))) is kind


def test_assert_without_a_value_points_to_virtual_gpus(check):
    (finding,) = check('raise torch.AcceleratorError("CUDA error: device-side assert triggered")', gpus=0).findings
    assert (finding.rule.id, "--gpus" in finding.fix) == ("portability/device-side-assert", True)
