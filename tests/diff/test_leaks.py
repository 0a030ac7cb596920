"""Capsules and recordings get sent on, so they hold the user's values only where a fault needs them, and say so."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from harness import write_script
from recorded import SEEDED, compare, diff, planted, record, replayed
from safetensors.torch import load_file

from torchsan.cli import main
from torchsan.diff.capsule.saved import FIXED, RENAMED, SAVED
from torchsan.diff.reference.ops import Op
from torchsan.recordings.reading import read_capsule

STORED = Path(__file__).parents[1] / "stored" / "recording-format-1"
WARNING = "real values of your data or weights"
DATA = """
    import sys
    salaries = torch.randint(30_000, 200_000, (64, 16)) + 0.25
    ids, weights, is_ill = torch.randint(50_000, (64,)), torch.randn(16, 8), torch.rand(64, 16) < 0.5
    sys.private.update(salaries=salaries, ids=ids, weights=weights, is_ill=is_ill)
"""


def when(condition):
    def kernel(exact, *args, **kwargs):
        returned = exact(*args, **kwargs)
        if condition(*args):
            (returned[0] if isinstance(returned, tuple) else returned).mul_(1.01)
        return returned

    return kernel


def is_large(x, *rest):
    return x.numel() > 512


@pytest.fixture
def private(monkeypatch):
    monkeypatch.setattr("sys.private", values := {}, raising=False)
    monkeypatch.setattr("torchsan.diff.replay.ATTEMPTS", 2)
    return values


def capsule_for(folder, line, op, kernel):
    """The finding, and the capsule's description and tensors, once it has been seen to tell the kernels apart."""
    (finding,) = diff(write_script(folder, f"{DATA}    {line}\n", prelude=SEEDED), fault=(op, kernel)).findings
    path = finding.divergence.capsule
    assert replayed(path, "cpu").miss is None
    with planted(op, kernel), pytest.raises(SystemExit, match="1"):
        runpy.run_path(f"{path}/reproduce.py")
    return finding, read_capsule(path), load_file(f"{path}/tensors.safetensors")


MADE_UP = {
    "data": ("salaries.log()", "log", is_large),
    "data of its own size": ("salaries.log()", "log", lambda x: x.numel() > 512 and x.min() > 1000),
    "a single value": ("salaries.log()", "log", lambda x: x.max() > 150_000),
    "weights": ("salaries @ weights", "mm", is_large),
    "indices": ("torch.rand(50_000, 2).index_select(0, ids)", "index_select", lambda x, dim, ids: len(ids) > 40),
    "offsets": (
        "F.embedding_bag(ids, torch.rand(50_000, 2), torch.tensor([0, 9, 30]))",
        "_embedding_bag_forward_only",
        lambda *_: True,
    ),
    "a mask and a number": ("salaries.masked_fill(is_ill, salaries[0, 0].item())", "masked_fill_.Scalar", is_large),
    "a list": ("torch._foreach_sqrt([salaries, salaries + 1])", "sqrt", is_large),
}


@pytest.mark.parametrize(("line", "op", "condition"), MADE_UP.values(), ids=MADE_UP)
def test_capsule_holds_made_up_values_where_those_repeat_the_fault(tmp_path, private, line, op, condition):
    finding, capsule, stored = capsule_for(tmp_path, line, op, when(condition))
    assert (capsule.own_values, "made up" in finding.fix, WARNING in finding.fix) == ([], True, False)
    reals = torch.cat(
        [private["salaries"].flatten(), private["salaries"].log().flatten(), private["weights"].flatten()]
    )
    for tensor in stored.values():
        if tensor.dtype is torch.bool:
            assert not torch.equal(tensor, private["is_ill"].flatten())
        else:
            assert torch.isin(tensor.float(), reals if tensor.is_floating_point() else private["ids"]).sum() <= 2
    assert private["salaries"][0, 0].item() not in capsule.arguments.values()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="the op is oneDNN's")
def test_capsule_of_a_fused_backward_op_is_made_up_with_what_its_forward_op_saves(tmp_path, private):
    line = "nn.LSTM(16, 4)(salaries[:, None] / 2**17)[0].sum().backward()"
    _, capsule, stored = capsule_for(tmp_path, line, "mkldnn_rnn_layer_backward", when(lambda *_: True))
    assert capsule.own_values == [] and not torch.are_deterministic_algorithms_enabled()
    for tensor in stored["input"], stored["workspace"].view(torch.float32):
        assert torch.isin(tensor, private["salaries"] / 2**17).sum() <= 2


@pytest.mark.parametrize("name", SAVED)
def test_each_fused_backward_op_has_all_that_its_forward_op_needs(name):
    backward, forward = Op(f"aten::{name}"), Op(f"aten::{name.removesuffix('_backward')}")
    needed = {RENAMED.get(one.name, one.name) for one in forward.arguments if not one.has_default_value()}
    assert needed | set(filter(None, SAVED[name])) <= {*backward.names, *FIXED}
    assert len(SAVED[name]) <= len(forward.returns)


def test_capsule_keeps_only_the_values_that_the_fault_needs_and_says_so(tmp_path, private, capsys):
    kernel = when(lambda x, y: x.numel() > 512 and (x == private["salaries"][7, 3]).any())
    finding, capsule, stored = capsule_for(tmp_path, "salaries @ weights", "mm", kernel)
    assert capsule.own_values == ["self"]
    assert f"{WARNING} in `self`" in finding.fix
    assert torch.isin(stored["self"], private["salaries"]).sum() == 1
    assert not torch.isin(stored["mat2"], private["weights"]).any()
    assert "real run are in: self" in Path(finding.divergence.capsule, "reproduce.py").read_text()
    assert main(["explain", finding.rule.id]) == 0
    assert WARNING in " ".join(capsys.readouterr().out.split())


def test_capsule_of_a_fault_that_struck_once_is_made_up(tmp_path, private):
    calls = itertools.count()
    script = write_script(tmp_path, f"{DATA}    salaries.sqrt()\n", prelude=SEEDED)
    (finding,) = diff(script, fault=("sqrt", when(lambda x: next(calls) == 0))).findings
    held = load_file(f"{finding.divergence.capsule}/tensors.safetensors")["self"]
    assert (len(held), torch.isin(held, private["salaries"]).any()) == (1024, False)
    assert replayed(finding.divergence.capsule, "cpu").miss is None


def test_capsule_of_the_last_release_is_said_to_hold_real_values():
    (finding,) = compare(STORED / "a", STORED / "b").findings
    assert WARNING in finding.fix


def test_recording_holds_no_sample_and_no_element_of_a_wrong_result(tmp_path):
    source = """
        salaries = [int("73") * 1000 + 519.0, int("84") * 1000 + 627.0]
        rows = torch.utils.data.DataLoader(salaries, collate_fn=lambda rows: torch.tensor(rows).abs())
        for salary in rows:
            nn.Identity()(salary)
    """
    script = write_script(tmp_path, source, prelude=SEEDED)
    folder = record(tmp_path / "a", script, fault=("abs", when(lambda x: True)))
    text = "".join(path.read_text() for path in folder.rglob("*.json*"))
    assert '"batch"' in text and "1% off" in text
    assert not any(f"{salary}." in text or f'"{salary}"' in text for salary in (73519, 84627))
