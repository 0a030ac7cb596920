"""`torchsan doctor`."""

import torch
from harness import torchsan

from torchsan.activation import checkup
from torchsan.compat import self_test


def test_doctor_passes_and_names_the_versions(tmp_path):
    result = torchsan(tmp_path, "doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.status, result.stdout.count("\n  ok ")) == (0, len(self_test.ALL) + 1)
    assert f"torch         {torch.__version__}" in result.stdout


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
