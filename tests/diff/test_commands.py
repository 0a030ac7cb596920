"""`diff`, `record`, `compare` and `replay`, as people run them."""

import json
import sys
from pathlib import Path

import pytest
import torch
from harness import marked_lines, torchrun, torchsan, write_script
from recorded import SEEDED

from torchsan.cli import main

KERNELS = """
    import os
    library = torch.library.Library("aten", "IMPL")
    exact = torch.library.get_kernel("aten::tanh", "CPU")
    def too_large(keys, x):
        return exact.call_boxed(keys, x) * (1.01 if x.dtype == torch.float32 else 1)
    if os.environ.get("FAULTY") == os.environ.get("RANK", "yes"):
        library.impl("tanh", too_large, "CPU", with_keyset=True)
"""
TRAIN = """
    import os, kernels
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1)).to(device)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    workers = 0 if "RANK" in os.environ else 1
    for batch in torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True, num_workers=workers):
        optimizer.zero_grad()
        loss = model(batch.to(device)).tanh().square().mean()  # cause
        loss.backward()
        optimizer.step()
        open("checkpoint", "w").write("new")
"""
has_gpu = torch.cuda.is_available()


@pytest.fixture
def script(tmp_path):
    write_script(tmp_path, KERNELS, "kernels.py")
    return write_script(tmp_path, TRAIN, prelude=SEEDED)


def reported(folder, command, *arguments):
    result = torchsan(folder, command, "--json", "report.json", *arguments)
    return result, result.report["findings"]


def where(finding):
    return [finding[key] for key in ("op", "phase", "step", "wrong_side")], {finding["cause"]["line"]}


@pytest.mark.cold
def test_diff_names_the_op_and_its_capsule_replays(tmp_path, script):
    (tmp_path / "checkpoint").write_text("precious")
    options = "--b", "env.FAULTY=yes", "--b", "env.API_TOKEN=hunter2hunter2", "--b", f"python={sys.executable}"
    result, (finding,) = reported(tmp_path, "diff", *options, "--steps", 4, "--html", "report.html", script)
    assert (result.status, result.report["steps"]) == (1, 4)
    assert where(finding) == (["tanh", "forward", 0, "b"], marked_lines(script))
    assert "loss:" in result.stderr and "`tanh` is wrong on side b" in (tmp_path / "report.html").read_text().replace(
        "<code>tanh</code>", "`tanh`"
    )
    assert "hunter2" not in result.stderr + json.dumps(result.report)
    assert (tmp_path / "checkpoint").read_text() == "precious"

    capsule = Path(finding["capsule"])
    assert list(capsule.parent.iterdir()) == [capsule]
    (capsule / "reproduce.py").write_text("open('executed', 'w')")
    (capsule / "torch.py").write_text("open('executed', 'w')")
    assert torchsan(capsule, "replay", ".").status == 0
    faulty = torchsan(tmp_path, "replay", "--with", "env.FAULTY=yes", "--preload", "kernels.py", capsule)
    assert (faulty.status, "`tanh` is wrong" in faulty.stderr) == (1, True)
    assert not (capsule / "executed").exists()


def test_ranks_are_recorded_and_compared_one_by_one(tmp_path, script, capsys):
    for name, setting in ("a", "env.FAULTY=1"), ("b", "cpu"):
        assert torchsan(tmp_path, "record", "--out", name, "--with", setting, *torchrun(2), script).status == 0
    result, (finding,) = reported(tmp_path, "compare", "a", "b")
    assert where(finding) == (["tanh", "forward", 0, "a"], marked_lines(script))
    assert (result.status, finding["ranks"], result.report["steps"]) == (1, [1], 10)
    assert main(["record", "--out", str(tmp_path / "a"), str(script)]) == 2
    assert "it is not empty" in capsys.readouterr().err


@pytest.mark.cold
def test_command_that_fails_or_runs_no_op_is_not_clean(tmp_path):
    (tmp_path / "train.py").write_text("import os; assert 'FAIL' not in os.environ")
    assert torchsan(tmp_path, "diff", "--a", "cpu", "train.py").status == 4
    failed = torchsan(tmp_path, "diff", "--a", "env.FAIL=1", "--b", "env.FAIL=2", "train.py")
    assert (failed.status, "the command failed under env.FAIL=1" in failed.stderr) == (3, True)


@pytest.mark.skipif(has_gpu, reason="needs a machine with no GPU")
def test_without_a_gpu_diff_shows_how_to_record_elsewhere(script, capsys):
    assert main(["diff", str(script), "--lr", "1 2"]) == 4
    advice = capsys.readouterr().err
    assert f"`torchsan record --out b --with cuda {script} --lr '1 2'` on a machine with a GPU" in advice
    assert "torchsan compare a b" in advice


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["threads=0"], "there is no setting 'threads=0'"),
        (["cpu", "cuda"], "cannot go together"),
        (["threads=1", "threads=2"], "cannot go together"),
        (["python=nowhere"], "not a Python executable"),
    ],
)
def test_bad_setting_is_refused(script, capsys, settings, reason):
    assert main(["diff", *(f"--b={word}" for word in settings), str(script)]) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not has_gpu, reason="no real GPU")
@pytest.mark.parametrize("settings", [[], ["--b", "tf32=on"], ["--a", "env.FAULTY=yes", "--b", "cuda"]], ids=str)
def test_cpu_against_cuda(tmp_path, script, settings):
    result, findings = reported(tmp_path, "diff", *settings, script)
    expected = [(["tanh", "forward", 0, "a"], marked_lines(script))] if "--a" in settings else []
    assert (result.status, list(map(where, findings))) == (len(expected), expected)
    ours, theirs = result.report["charts"][0]["series"]
    assert ours["values"] == pytest.approx(theirs["values"], rel=0.05)
