"""A project's tests, for the plugin to run."""

import unittest
from unittest import mock

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class LeavesGpu(nn.Module):
    def forward(self, x):
        out = torch.zeros(x.shape)  # cause
        out[:] = x
        return out


def leave_gpu():
    return LeavesGpu()(torch.ones(2, device="cuda", requires_grad=True))


def mix_devices():
    stray = torch.ones(2)  # cause
    return stray + torch.ones(2, device="cuda:1")


@pytest.fixture
def faulty_setup():
    return leave_gpu()


@pytest.fixture
def faulty_teardown():
    yield
    leave_gpu()


def test_trains():
    model = nn.DataParallel(nn.Linear(2, 2).cuda())
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(4, 2, device="cuda")).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("time", ["first", "again"])
def test_warning(time):
    leave_gpu()


def test_error():
    mix_devices()


def test_own_failure():
    assert torch.ones(1, device="cuda").item() == 2


def test_provokes_an_error():
    model = nn.Linear(2, 2).cuda()
    torch.optim.SGD(model.parameters())
    with pytest.raises(RuntimeError, match="same device"):
        model(torch.ones(1, 2))


def test_setup(faulty_setup):
    pass


def test_teardown(faulty_teardown):
    pass


@pytest.mark.torchsan(expect="device/output-left-gpu")
def test_expected_warning():
    leave_gpu()


@pytest.mark.torchsan(expect=["device/mixed-operands"])
def test_expected_error():
    mix_devices()


@pytest.mark.torchsan(expect="device")
def test_expected_and_caught():
    with pytest.raises(RuntimeError):
        mix_devices()


@pytest.mark.torchsan(expect="device")
def test_expected_but_fails_by_itself():
    with pytest.raises(RuntimeError):
        mix_devices()
    raise KeyError("its own")


@pytest.mark.torchsan(expect="device/mixed-operands")
def test_expected_in_vain():
    pass


@pytest.mark.torchsan(expect="device/mixed-operands")
def test_expected_and_another():
    leave_gpu()
    mix_devices()


@pytest.mark.torchsan(ignore="device")
def test_ignored():
    leave_gpu()


@pytest.mark.torchsan(expect="device/mixed-operand")
def test_misspelt_marker():
    pass


@pytest.mark.xfail(strict=True)
def test_known_to_fail():
    leave_gpu()


def test_breaks_a_check(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    leave_gpu()


def test_with_mocks(monkeypatch):
    for name in "time.time", "os.open", "os.scandir", "json.dumps":
        monkeypatch.setattr(name, mock.Mock())
    leave_gpu()


def test_unsupported():
    torch.cuda.CUDAGraph()


@pytest.mark.torchsan(expect="device/output-left-gpu")
def test_expected_in_one_subtest(subtests):
    for act in int, leave_gpu, int:
        with subtests.test():
            act()


class TestLastingPatch:
    @pytest.fixture(scope="class")
    @staticmethod
    def backward():
        with mock.patch("torch.autograd.backward", wraps=torch.autograd.backward) as spy:
            yield spy

    @pytest.mark.parametrize("time", [1, 2])
    @pytest.mark.torchsan(expect="numeric")
    def test_lasting_patch(self, backward, time):
        model = nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        (model(torch.ones(1, 2, device="cuda")) - 9).log().sqrt().backward()
        optimizer.step()
        assert backward.call_count == time


class Classic(unittest.TestCase):
    def test_unittest_error(self):
        mix_devices()

    def test_unittest_provokes_an_error(self):
        self.assertRaises(RuntimeError, mix_devices)
