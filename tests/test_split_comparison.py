"""DataParallel's rules that decide by running the call again, and that doing so leaves the run as it was."""

import pytest
from harness import verdict_on, write_script

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = """
def flip(x):
    return x.transpose(0, 1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.drop, self.norm = nn.GRU(3, 3), nn.Dropout(), nn.BatchNorm1d(4)
        self.attend, self.memory = nn.MultiheadAttention(3, 1, dropout=0.1), nn.Parameter(torch.randn(5, 4, 3))
    def forward(self, x):
        return {result}
torch.manual_seed(0)
net = Net().cuda()
{setup}
for _ in range(2):
    nn.DataParallel(net)({batch}).sum().backward()
"""
SQUARE, OBLONG = "torch.randn(8, 4, 3)", "torch.randn(12, 4, 3)"
CORRECT = {
    "transposed in a helper": "flip(self.rnn(flip(x))[0])",
    "dropout": "flip(self.rnn(flip(self.drop(x) + torch.randn_like(x)))[0])",
    "batchnorm": "flip(self.rnn(flip(self.norm(x)))[0])",
    "loss per replica": "self.rnn(flip(x))[0].square().mean()",
    "attention to a fixed memory": "self.attend(self.drop(x), self.memory, self.memory)[0]",
}
FAULTY = {
    "plain": ("self.rnn(x)[0]", SQUARE),
    "transposed twice": ("self.rnn(x.transpose(0, 1).transpose(0, 1))[0]", SQUARE),
    "dropout, batchnorm and a loss": ("self.rnn(self.norm(self.drop(x)))[0].mean()", SQUARE),
    "attention on dummy data": ("self.attend(x, x, x)[0]", "torch.ones(8, 4, 3)"),
    "oblong": ("self.rnn(x)[0]", OBLONG),
}


def rules_of(verdict):
    assert (verdict.problems, verdict.command_status) == ([], 0)
    return [finding.rule.id for finding in verdict.findings]


@pytest.mark.parametrize("result", CORRECT.values(), ids=CORRECT)
def test_correct_model_is_clean(check, result):
    assert rules_of(check(MODEL.format(result=result, batch=SQUARE, setup=""))) == []


def test_hook_that_transposes_is_clean(check):
    setup = "net.rnn.register_forward_pre_hook(lambda _, inputs: flip(inputs[0]))"
    assert rules_of(check(MODEL.format(result="flip(self.rnn(x)[0])", batch=SQUARE, setup=setup))) == []


@pytest.mark.parametrize(("result", "batch"), FAULTY.values(), ids=FAULTY)
def test_split_along_time_is_found(check, result, batch):
    assert rules_of(check(MODEL.format(result=result, batch=batch, setup=""))) == ["dataparallel/wrong-dimension"]


@pytest.mark.parametrize(("batch", "rules"), [(SQUARE, []), (OBLONG, ["dataparallel/wrong-dimension"])])
def test_outside_a_rehearsal_the_shape_decides_and_nothing_runs_again(check, monkeypatch, batch, rules):
    monkeypatch.setattr("torchsan.config.ProbeOptions.is_rehearsal", False)
    monkeypatch.setattr("torchsan.checks.dataparallel.wrong_dimension.rerun", None)
    assert rules_of(check(MODEL.format(result="self.rnn(x)[0]", batch=batch, setup=""))) == rules


def test_comparison_leaves_the_run_as_it_was(tmp_path, capsys, caplog, monkeypatch):
    """The replicas run one after the other, so that what they share is updated in a set order."""
    source = """
        import logging, os, random, threading, types
        import numpy as np
        class Meter:
            def __init__(self):
                self.sizes = []
        calls, seen, hooked, first_done = 0, [], [], threading.Event()
        rng, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn, self.norm, self.meter = nn.GRU(3, 3), nn.BatchNorm1d(4), Meter()
                self.register_buffer("total", torch.zeros(()))
            def forward(self, x, notes):
                global calls
                if x.device.index:
                    first_done.wait()
                os.write(descriptor, b".")
                calls += 1
                for sizes in seen, self.meter.sizes, notes.sizes:
                    sizes.append(len(x))
                print("forward")
                logging.warning("forward")
                self.total.add_(1)
                noise = rng.random() + random.random() + np.random.rand() + torch.rand((), generator=generator)
                y = self.rnn(F.dropout(self.norm(x)) + noise + torch.rand(()))[0]
                first_done.set()
                return y
        descriptor = os.open("calls", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        net, notes = Net().cuda(), types.SimpleNamespace(sizes=[])
        net.rnn.register_forward_hook(lambda *_: hooked.append(1))
        with nn.modules.module.register_module_forward_hook(lambda *_: hooked.append(2)):
            for _ in range(3):
                first_done.clear()
                out = nn.DataParallel(net)(torch.randn(8, 4, 3), notes)
                out.sum().backward()
        os.close(descriptor)
        print(out.tolist(), calls, seen, sorted(hooked), net.meter.sizes, notes.sizes)
        print([tensor.tolist() for tensor in (*net.buffers(), *(p.grad for p in net.parameters()))])
    """
    runs = []
    for is_rehearsal in True, False:
        monkeypatch.setattr("torchsan.config.ProbeOptions.is_rehearsal", is_rehearsal)
        (folder := tmp_path / str(is_rehearsal)).mkdir()
        found = rules_of(verdict_on(folder, write_script(folder, source), 2))
        assert (len(found), (folder / "calls").stat().st_size) == ((1, 8) if is_rehearsal else (0, 6))
        runs.append((capsys.readouterr().out, list(caplog.messages)))
        caplog.clear()
    assert runs[0] == runs[1]


def test_empty_parameters_are_found_away_from_the_call_that_reads_them(check):
    verdict = check("""
        class Net(nn.Linear):
            def forward(self, x):
                weights = list(self.parameters())
                return x @ weights[0].T
        nn.DataParallel(Net(3, 2).cuda())(torch.ones(4, 3))
    """)
    assert [finding.rule.id for finding in verdict.findings] == ["dataparallel/no-parameters-in-replica"]


def test_the_word_parameters_is_no_evidence(check):
    verdict = check("""
        import types
        class Net(nn.Module):
            config = types.SimpleNamespace(parameters=torch.ones(6, 2))
            def forward(self, x):
                return x @ self.config.parameters.to(x.device)
        nn.DataParallel(Net())(torch.ones(6))
    """)
    assert [finding.rule.id for finding in verdict.findings] == ["dataparallel/wrong-dimension"]
