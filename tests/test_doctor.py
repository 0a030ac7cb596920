"""`torchsan doctor`."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import TIMEOUT, quick_starts, torchsan, torchsan_here

from torchsan.checkup import self_tests
from torchsan.checkup.cuda_rules import cuda_rules
from torchsan.cli import doctor
from torchsan.compat import self_test
from torchsan.probe.patches import Patches
from torchsan.supervisor import gpu_checkup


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
    assert self_tests.main() == 4
    printed = capsys.readouterr().out
    assert "FAILED  device checks are shipped (ZeroDivisionError" in printed
    assert (printed.count("FAILED"), "ok      virtual gpus train" in printed) == (2, True)


def test_torch_that_cannot_be_imported_is_no_pass(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    result = torchsan(tmp_path, "doctor", env={"PYTHONPATH": str(tmp_path)})
    assert (result.status, "a broken installation" in result.stderr, "broke off" in result.stdout) == (4, True, True)


ON_STAND_IN = """
import contextlib, pathlib, sys
sys.path.insert(0, {tests!r})
import torch, torch._dynamo
from strict_cuda import strict_cuda
from torchsan.checkup import on_gpu
from torchsan.probe import core

with contextlib.nullcontext() if sys.argv[2] == "virtual" else strict_cuda(pathlib.Path({folder!r}), 2):
    {defect}
    on_gpu.main(*sys.argv[1:])
"""


@pytest.fixture
def doctor_on_stand_in(tmp_path, monkeypatch):
    def run(gpus, defect=""):
        script = tmp_path / "on_stand_in.py"
        script.write_text(ON_STAND_IN.format(tests=str(Path(__file__).parent), folder=str(tmp_path), defect=defect))
        monkeypatch.setattr(gpu_checkup, "COMMAND", (sys.executable, str(script)))
        monkeypatch.setattr(gpu_checkup, "STEPS", 6)
        monkeypatch.setattr(doctor, "MOST_SECONDS", TIMEOUT)
        monkeypatch.setattr(doctor, "_real_gpus", lambda: str(gpus))
        # The self-tests have a test of their own.
        monkeypatch.setattr(doctor, "subprocess", mock.Mock(**{"run.return_value.returncode": 0}))
        with quick_starts():
            result = torchsan_here(tmp_path, "doctor")
        print(result.stdout)
        return result.status, result.stdout.partition("on the real GPUs\n")[2]

    return run


def test_doctor_holds_torchsan_to_the_gpus(tmp_path, doctor_on_stand_in):
    status, printed = doctor_on_stand_in(2)
    assert (status, printed.count("the same losses"), printed.count("ms watched")) == (0, 3, 3)
    assert f"agree on {len(cuda_rules())} of {len(cuda_rules())} rules" in printed
    assert (tmp_path / "misuses.txt").read_text() == ""


def test_doctor_shows_a_disagreement_a_changed_loss_and_a_crash(doctor_on_stand_in):
    defects = [
        "torch.histogram = torch.neg",
        "torch.cuda.CUDAGraph.replay = None",
        "torch.manual_seed = lambda _, seed=torch.manual_seed: seed(len(core.current.subscriptions))",
    ]
    status, printed = doctor_on_stand_in(1, f"if sys.argv[2] != 'virtual': {'; '.join(defects)}")
    assert (status, "DDP" in printed) == (4, False)
    assert (
        "FAILED  torch.histogram(g)\n            real:    cuda:0, torch.float32\n            virtual: Runt" in printed
    )
    assert "the loss of step 0 is" in printed
    assert "FAILED  rank 0 broke off with status 1" in printed


def test_doctor_ends_what_runs_out_of_time(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_checkup, "COMMAND", ("sh", "-c", "sleep 600"))
    results = list(gpu_checkup.GpuCheckup(tmp_path, 1, deadline=0).results())
    assert [result.text for result in results if "ran out of time" in result.text] == [
        f"{name} ran out of time" for name in ("the real GPU", "the virtual GPU", "rank 0")
    ]
    assert not any(result.has_passed for result in results)
