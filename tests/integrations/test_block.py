import runpy
import subprocess
import sys
import types

import pytest
import torch
from manual import snippets_of
from torch import nn, ones

import torchsan


def mix():
    return torch.ones(2) + torch.ones(2, device="cuda")


def test_the_error_passes_through_and_is_explained(capsys):
    with pytest.raises(RuntimeError, match="same device"), torchsan.watch(gpus=1) as findings:
        mix()
    assert [(found.rule.id, found.cause.line) for found in findings] == [
        ("device/mixed-operands", mix.__code__.co_firstlineno + 1)
    ]
    assert findings.outcome == "findings" and str(findings) in capsys.readouterr().err


def test_keep_going_ignore_and_quiet(capsys):
    with torchsan.watch(gpus=1, keep_going=True, ignore=["device/mixed-operands"], quiet=True) as findings:
        mix()
        torch.ones(2, device="cuda").numpy()
    assert [found.rule.id for found in findings] == ["device/numpy-of-gpu-tensor"] and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("act", "outcome"),
    [(int, "clean"), (lambda: 1 / 0, "script-failed"), (lambda: torch.cuda.CUDAGraph(), "unsupported")],
)
def test_no_finding_is_not_yet_clean(act, outcome):
    try:
        with torchsan.watch(gpus=1) as findings:
            assert findings.outcome == "nothing-observed"
            act()
    except (ZeroDivisionError, RuntimeError):
        pass
    assert (findings, findings.outcome) == ([], outcome)


def test_an_inner_block_leaves_its_findings_to_the_outer():
    with torchsan.watch(gpus=1, keep_going=True) as outer, torchsan.watch(gpus=3) as inner:
        mix()
    assert (len(outer), inner.outcome) == (1, "nothing-observed")


def test_the_cpu_alone_trains_as_it_does_unwatched():
    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
        model(torch.rand(4, 3)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        return model[0].weight

    with torchsan.watch(gpus=0) as findings:
        watched = train()
    assert findings.outcome == "clean" and watched.equal(train())


def test_names_imported_before_or_inside_the_block(monkeypatch):
    library = types.ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", library)
    with torchsan.watch(gpus=1):
        assert ones(1, device="cuda").is_cuda
        exec("from torch import FloatTensor", vars(library))
    assert ones is torch.ones and library.FloatTensor is torch.FloatTensor


def test_random_numbers_follow_a_seed_from_outside_and_go_on_across_blocks():
    def draw(times):
        with torchsan.watch(gpus=1):
            return [torch.rand(1, device="cuda").item() for _ in range(times)]

    torch.manual_seed(3)
    at_once = draw(2)
    torch.manual_seed(3)
    assert draw(1) + draw(1) == at_once


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"gpus": -1}, "`gpus`: expected a whole number"),
        ({"gpus": 1, "gpu_memory": "much"}, "such as 16GiB"),
        ({"gpus": 0, "gpu_memory": "1GiB"}, "for virtual GPUs"),
        ({"ignore": ["devise"]}, "did you mean `device`"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text), torchsan.watch(**options):
        pytest.fail("the block ran")


def test_the_manuals_block(tmp_path):
    _, block = snippets_of("integrations.md", "python")
    (script := tmp_path / "block.py").write_text(block)
    assert len(runpy.run_path(str(script))["findings"]) == 1


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import torchsan; print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'torchsan'}"
