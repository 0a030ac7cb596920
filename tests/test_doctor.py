"""`torchsan doctor`."""

import pytest
import torch
from harness import torchsan

from torchsan.activation import checkup
from torchsan.compat import self_test
from torchsan.probe.patches import Patches


def test_doctor_passes_and_names_the_versions(tmp_path):
    result = torchsan(tmp_path, "doctor", "--patches", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.status, result.stdout.count("\n  ok ")) == (0, len(self_test.ALL) + 1)
    assert f"torch         {torch.__version__}" in result.stdout
    assert {"  torch.Tensor.to", "  torch._C._cuda_getDevice"} <= set(result.stdout.splitlines())


def test_a_missing_name_can_be_added_but_not_replaced():
    patches = Patches()
    with pytest.raises(AttributeError, match="`renamed`: `torch` has no"):
        patches.set(torch, renamed=1)
    with pytest.raises(AttributeError):
        patches.wrap(torch, "renamed", print)
    patches.add(torch, renamed=1)
    assert torch.renamed == 1
    patches.undo()
    assert not hasattr(torch, "renamed")


def test_each_failure_is_listed_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setattr(self_test, "generated_device_check", lambda name: 1 / 0)
    monkeypatch.setattr(self_test, "default_device", lambda: None)
    assert checkup.main() == 4
    printed = capsys.readouterr().out
    assert "FAILED  device checks are shipped (ZeroDivisionError" in printed
    assert (printed.count("FAILED"), "ok      virtual gpus train" in printed) == (2, True)


def test_torch_that_cannot_be_imported_is_no_pass(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    result = torchsan(tmp_path, "doctor", env={"PYTHONPATH": str(tmp_path)})
    assert (result.status, "a broken installation" in result.stderr, "broke off" in result.stdout) == (4, True, True)
