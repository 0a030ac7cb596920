"""`--disable FAMILY` switches a family's checks off, and the machinery that only they need."""

import sys
import threading

import pytest
import torch
from harness import torchsan, torchsan_here, watched, write_script
from torch import nn

from torchsan import watch
from torchsan.checks import all_checks
from torchsan.compat.modes import mode_count
from torchsan.findings.rules import CHECKED_BY_RUN

NAN = """
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    (weight - 2).sqrt().sum().backward()
    optimizer.step()
"""
MACHINERY = {
    "numeric": ("torchsan.numeric",),
    "dataparallel": ("torchsan.probe.dataparallel.lost_writes", "torchsan.probe.dataparallel.watched_sequences"),
    "portability": ("torchsan.probe.cuda.defects.look_for", "torchsan.probe.cuda.rnn_modes._train"),
    "device": ("torchsan.probe.tensors.device_names",),
}
"""Modules and functions outside a family's folder that only it needs."""
SHARED = "torchsan.numeric.measure"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4, batch_first=True)

    def forward(self, x, lengths):
        scores = self.rnn(x)[0][:, -1] * lengths[0]
        return nn.functional.multilabel_margin_loss(scores, torch.zeros_like(scores, dtype=torch.long))[None]


def functions_run_by_a_training(folder, disable):
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("torchsan"):
            names.add(f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}")

    with watched(folder, 2, disable=disable):
        sys.setprofile(note)
        threading.setprofile(note)
        try:
            model = nn.DataParallel(Net().cuda()).train()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for batch in torch.utils.data.DataLoader(torch.ones(8, 3, 4), 4):
                optimizer.zero_grad()
                model(batch, [1] * 4).mean().backward()
                optimizer.step()
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
    return names


@pytest.fixture(scope="module")
def run_by_default(tmp_path_factory):
    return functions_run_by_a_training(tmp_path_factory.mktemp("default"), ())


@pytest.mark.parametrize("family", sorted({check.family for check in all_checks()} & set(CHECKED_BY_RUN)))
def test_nothing_of_a_disabled_family_runs(tmp_path, run_by_default, family):
    machinery = MACHINERY.get(family, ())
    assert all(any(name.startswith(part) for name in run_by_default) for part in machinery)
    names = {name for name in functions_run_by_a_training(tmp_path, [family]) if not name.startswith(SHARED)}
    assert {name for name in names if name.startswith((f"torchsan.checks.{family}.", *machinery))} == set()


def test_with_every_family_disabled_no_function_mode_is_left(tmp_path):
    with watched(tmp_path, 0, disable=CHECKED_BY_RUN):
        assert mode_count() == 0


@pytest.mark.parametrize("how", ["flag", "setting"])
def test_the_command_says_what_is_switched_off(tmp_path, how):
    write_script(tmp_path, NAN)
    (tmp_path / "pyproject.toml").write_text('[tool.torchsan]\ndisable = ["numeric"]' * (how == "setting"))
    result = torchsan(tmp_path, "run", "--gpus", 0, *["--disable", "numeric"] * (how == "flag"), "train.py")
    assert (result.status, result.rules, "not checked: numeric" in result.stderr) == (0, [], True)


@pytest.mark.parametrize(("disable", "count"), [([], 1), (["numeric"], 0)])
def test_a_block_can_switch_a_family_off(tmp_path, monkeypatch, capsys, disable, count):
    monkeypatch.chdir(tmp_path)
    with watch(0, disable=disable) as findings:
        exec(compile(write_script(tmp_path, NAN).read_text(), tmp_path / "train.py", "exec"), {})
    assert (len(findings), "not checked: numeric" in capsys.readouterr().err) == (count, bool(disable))


def test_an_unknown_family_is_refused(tmp_path):
    with pytest.raises(Exception, match=r"expected one of the families.*'numerics'"), watch(0, disable=["numerics"]):
        pass
    (tmp_path / "pyproject.toml").write_text('[tool.torchsan]\ndisable = ["numerics"]')
    result = torchsan_here(tmp_path, "run", "--", "true")
    assert (result.status, "expected one of the families" in result.stderr) == (2, True)


def test_cuda_still_refuses_what_a_disabled_family_would_explain(check):
    verdict = check("torch.ones(2).cuda() + torch.ones(2)", disable=["device"], keep_going=True)
    assert (verdict.findings, verdict.outcome) == ([], "script-failed")
