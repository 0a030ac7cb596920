"""Each rule, on the smallest program that shows one more side of it."""

from pathlib import Path

import pytest
import snapshots
from harness import marked_lines, verdict_on, write_script

from torchsan.findings import Outcome
from torchsan.findings.rules import CATALOGUE
from torchsan.report.explanation import rules_page

pytestmark = pytest.mark.filterwarnings("ignore")

FAULTS = {
    "dtype that NCCL lacks": (
        "portability/refused-by-nccl",
        """
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            torch.distributed.all_reduce(torch.ones(2, dtype=torch.int16).cuda())  # cause
        finally:
            torch.distributed.destroy_process_group()
        """,
    ),
    "batch never moved": (
        "device/mixed-operands",
        """
        data = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.randint(2, (8,)))
        model = nn.Linear(3, 2).cuda()
        for x, y in torch.utils.data.DataLoader(data, batch_size=4):  # cause
            F.cross_entropy(model(x.cuda()), y)
        """,
    ),
    "factory that follows a stray": (
        "device/mixed-operands",
        """
        ids = torch.tensor([[1, 2]])  # cause
        positions = torch.arange(2, device=ids.device)
        nn.Embedding(4, 4).cuda()(positions)
        """,
    ),
    "memory that no factory made": (
        "device/mixed-operands",
        """
        raw = torch.frombuffer(bytearray(16), dtype=torch.float32)  # cause
        torch.ones(4).cuda() + raw
        """,
    ),
    "legacy constructor": (
        "device/mixed-operands",
        """
        noise = torch.FloatTensor(4).normal_()  # cause
        torch.ones(4).cuda() + noise
        """,
    ),
    "checkpoint mapped to the cpu": (
        "device/mixed-operands",
        """
        torch.save(torch.ones(4).cuda(), "mean.pt")
        mean = torch.load("mean.pt", map_location="cpu")  # cause
        torch.ones(4).cuda() - mean
        """,
    ),
    "tensor over a file's storage": (
        "device/mixed-operands",
        """
        table = torch.empty(0)
        table.set_(torch.UntypedStorage.from_file("table.bin", shared=True, nbytes=16))  # cause
        torch.ones(4).cuda() - table
        """,
    ),
    "running total": (
        "device/mixed-operands",
        """
        total = torch.tensor(0.0)  # cause
        total += torch.ones(4).cuda().sum()
        """,
    ),
    "model never moved": (
        "device/unmoved-module",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(3, 2)
            def forward(self, x):
                return self.layer(x)
        model = Net()  # cause
        model(torch.ones(1, 3).cuda())
        """,
    ),
    "model left on the cpu after saving": (
        "device/unmoved-module",
        """
        model = nn.Linear(3, 2).cuda()
        torch.save(model.cpu().state_dict(), "model.pt")  # cause
        model(torch.ones(1, 3).cuda())
        """,
    ),
    "layer built in forward": (
        "device/unmoved-module",
        """
        class Net(nn.Module):
            def forward(self, x):
                head = nn.Linear(3, 2)  # cause
                return head(x)
        Net().cuda()(torch.ones(1, 3).cuda())
        """,
    ),
    "tensors in a tuple": (
        "device/unmoved-attribute",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.state = (torch.zeros(3), torch.zeros(3))  # cause
            def forward(self, x):
                return x + self.state[1]
        Net().cuda()(torch.ones(3).cuda())
        """,
    ),
    "loop variable rebound": (
        "device/dropped-move",
        """
        x, y = torch.ones(3), torch.ones(3)
        for tensor in x, y:
            tensor = tensor.cuda()  # cause
        torch.ones(3).cuda() + x
        """,
    ),
    "gradient of a moved leaf": (
        "device/non-leaf-parameter",
        """
        image = torch.ones(3, requires_grad=True).cuda()  # cause
        image.sum().backward()
        image.grad.sign()
        """,
    ),
    "gradient passed to backward": (
        "device/gradient-on-wrong-device",
        """
        out = nn.Linear(3, 2).cuda()(torch.ones(3).cuda())
        seed = torch.ones(2)  # cause
        out.backward(seed)
        """,
    ),
    "gradient from a custom function": (
        "device/gradient-on-wrong-device",
        """
        class Stop(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()
            @staticmethod
            def backward(ctx, grad):
                return torch.zeros(grad.shape)  # cause
        Stop.apply(torch.ones(3, device="cuda", requires_grad=True)).sum().backward()
        """,
    ),
    "checkpoint from a larger machine": (
        "device/invalid-ordinal",
        """
        torch.save(torch.ones(1), "one.pt")
        torch.load("one.pt", map_location="cuda:5")  # cause
        """,
    ),
    "ordinal hidden by the environment": (
        "device/invalid-ordinal",
        """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        torch.cuda.set_device(1)  # cause
        """,
    ),
    "cpu tensor in a collective": (
        "device/cpu-tensor-in-nccl",
        """
        import torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        count = torch.tensor([3])  # cause
        try:
            dist.all_reduce(count)
        finally:
            dist.destroy_process_group()
        """,
    ),
    "one sample in training mode": (
        "dataparallel/batchnorm-single-sample",
        """
        actor = nn.DataParallel(nn.Sequential(nn.Linear(288, 256), nn.BatchNorm1d(256))).cuda()
        actor(torch.ones(288).cuda().view(1, -1))  # cause
        """,
    ),
    "keyword arguments on a short batch": (
        "dataparallel/spare-replica",
        """
        class Net(nn.Module):
            def forward(self, x, scale=1):
                return x * scale
        nn.DataParallel(Net())(torch.ones(1, 3), scale=2)  # cause
        """,
    ),
    "mask of one row drops half the batch": (
        "dataparallel/wrong-dimension",
        """
        class Net(nn.Module):
            def forward(self, x, mask):
                return x * mask
        nn.DataParallel(Net())(torch.ones(4, 3), torch.ones(1, 3))  # cause
        """,
    ),
    "0-dim argument": (
        "dataparallel/wrong-dimension",
        """
        class Net(nn.Module):
            def forward(self, x, scale):
                return x * scale
        nn.DataParallel(Net())(torch.ones(4, 3), torch.tensor(2.0))  # cause
        """,
    ),
    "time split into square chunks": (
        "dataparallel/wrong-dimension",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.GRU(3, 3)
            def forward(self, x):
                return self.rnn(x)[0]
        nn.DataParallel(Net().cuda())(torch.ones(8, 4, 3))  # cause
        """,
    ),
    "prototypes split with the batch": (
        "dataparallel/wrong-dimension",
        """
        class Net(nn.Module):
            def forward(self, x, prototypes):
                return x @ prototypes.T
        scores = nn.DataParallel(Net())(torch.ones(4, 3), torch.ones(6, 3))  # cause
        F.cross_entropy(scores, torch.tensor([5, 5, 5, 5]).cuda())
        """,
    ),
    "time-major output": (
        "dataparallel/ungatherable-output",
        """
        class Net(nn.Module):
            def forward(self, x):
                return x.transpose(0, 1)
        out = nn.DataParallel(Net())(torch.ones(4, 5, 3))  # cause
        out + torch.ones(5, 4, 3).cuda()
        """,
    ),
    "cpu output": (
        "dataparallel/ungatherable-output",
        """
        class Net(nn.Module):
            def forward(self, x):
                hits = torch.tensor([x.sum().item()])  # cause
                return x, hits
        nn.DataParallel(Net())(torch.ones(4, 3))
        """,
    ),
    "item of a gathered scalar": (
        "dataparallel/vector-loss",
        """
        loss = nn.DataParallel(nn.MSELoss())(torch.ones(4), torch.ones(4))  # cause
        print(loss.item())
        """,
    ),
    "initialisation flag": (
        "dataparallel/lost-state",
        """
        class ActNorm(nn.Module):
            def __init__(self):
                super().__init__()
                self.shift, self.ready = nn.Parameter(torch.zeros(3)), False
            def forward(self, x):
                if not self.ready:
                    self.shift.data.copy_(x.mean(0))
                    self.ready = True  # cause
                return x - self.shift
        model = nn.DataParallel(ActNorm().cuda())
        for _ in range(3):
            model(torch.randn(4, 3))
        """,
    ),
    "attribute that the module never gets": (
        "dataparallel/lost-state",
        """
        class Net(nn.Module):
            def forward(self, x):
                self.features = x.relu()  # cause
                return x
        model = nn.DataParallel(Net())
        model(torch.ones(4, 3))
        print(model.module.features)
        """,
    ),
    "method of the wrapped model": (
        "dataparallel/wrapped-attribute",
        """
        model = nn.DataParallel(nn.Linear(3, 2).cuda())
        model.reset_parameters()  # cause
        """,
    ),
    "layers in a list on the first gpu": (
        "dataparallel/pinned-to-one-gpu",
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = [nn.Linear(3, 3).cuda()]  # cause
            def forward(self, x):
                return self.layers[0](x)
        nn.DataParallel(Net())(torch.ones(4, 3))
        """,
    ),
    "functional data_parallel": (
        "dataparallel/wrong-dimension",
        """
        nn.parallel.data_parallel(nn.Linear(8, 2).cuda(), torch.ones(8).cuda(), [0, 1])  # cause
        """,
    ),
    "batch size from a setting": (
        "dataparallel/fixed-batch-size",
        """
        class Net(nn.Linear):
            batch_size = 8
            def forward(self, x):
                return super().forward(x.view(self.batch_size, -1))
        nn.DataParallel(Net(6, 2).cuda())(torch.ones(8, 2, 3))  # cause
        """,
    ),
    "copy made before the move": (
        "device/unmoved-module",
        """
        import copy
        model = nn.Linear(3, 3)
        average = copy.deepcopy(model)  # cause
        model.cuda()
        average(torch.ones(3).cuda())
        """,
    ),
    "error that ends a thread": (
        "device/mixed-operands",
        """
        import threading
        stray = torch.ones(2)  # cause
        thread = threading.Thread(target=lambda: torch.ones(2).cuda() + stray)
        thread.start()
        thread.join()
        """,
    ),
    "integer matrices": (
        "portability/unsupported-dtype",
        """
        edges = torch.ones(3, 3, dtype=torch.long).cuda()
        edges @ edges  # cause
        """,
    ),
    "probabilities under autocast": (
        "portability/banned-under-autocast",
        """
        with torch.autocast("cuda"):
            F.binary_cross_entropy(torch.rand(3).cuda(), torch.rand(3).cuda())  # cause
        """,
    ),
    "compile": (
        "portability/compile-skipped",
        """
        model = torch.compile(nn.Linear(3, 2).cuda())  # cause
        assert model(torch.ones(3).cuda()).is_cuda
        """,
    ),
}


@pytest.mark.parametrize(("rule", "source"), FAULTS.values(), ids=FAULTS)
def test_fault_is_named_at_its_cause(tmp_path, rule, source):
    script = write_script(tmp_path, source)
    verdict = verdict_on(tmp_path, script, 2)
    assert [(finding.rule.id, {finding.cause.line}) for finding in verdict.findings] == [(rule, marked_lines(script))]
    assert verdict.problems == []


def test_every_rule_has_a_failing_program():
    """Each snapshot names a test, which fails unless it shows that rule."""
    assert set(snapshots.owners()) == set(CATALOGUE)


def test_rules_page_is_up_to_date():
    assert (Path(__file__).parents[1] / "docs" / "rules.md").read_text() == rules_page(CATALOGUE.values())


def test_both_operands_are_traced(check):
    (finding,) = check("""
        on_gpu = torch.ones(3).cuda()
        on_cpu = torch.ones(3)
        (on_gpu * 2) + (on_cpu * 2)
    """).findings
    assert (finding.trail[0].line, finding.cause.line, finding.symptom.line) == (2, 3, 4)


def test_one_sample_in_training_mode_points_to_eval(check):
    (finding,) = check(FAULTS["one sample in training mode"][1], gpus=4).findings
    assert "training mode" in finding.message
    assert "eval()" in finding.fix


def test_warning_becomes_an_error_where_its_symptom_raises(check):
    (finding,) = check(FAULTS["attribute that the module never gets"][1]).findings
    assert finding.severity == "error"


def test_error_that_one_gpu_gives_too_is_not_blamed_on_the_split(check):
    verdict = check("nn.DataParallel(nn.Linear(3, 2).cuda())(torch.ones(4, 5))")
    assert verdict.outcome == Outcome.SCRIPT_FAILED


def test_looking_into_a_failed_call_leaves_no_trace(check, capsys):
    verdict = check("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm, self.seen = nn.BatchNorm1d(3), []
            def forward(self, x, shared):
                print("forward")
                self.seen.append(len(x))
                return self.norm(x @ shared) + torch.rand(3, device=x.device)
        model = nn.DataParallel(Net().cuda())
        before = torch.cuda.get_rng_state()
        try:
            model(torch.ones(4, 2), torch.ones(2, 3))
        except RuntimeError:
            assert model.module.seen == [2, 2] and model.module.norm.num_batches_tracked == 0
            assert torch.equal(before, torch.cuda.get_rng_state())
    """)
    assert verdict.outcome == Outcome.CLEAN
    assert capsys.readouterr().out.count("forward") == 2


def test_checkpoint_that_is_loaded_again_with_the_right_keys_is_clean(check):
    verdict = check("""
        model, state = nn.DataParallel(nn.Linear(3, 2).cuda()), nn.Linear(3, 2).state_dict()
        if model.load_state_dict(state, strict=False).missing_keys:
            model.module.load_state_dict(state)
    """)
    assert verdict.outcome == Outcome.CLEAN


def test_check_that_fails_is_switched_off_and_reported(check, monkeypatch):
    monkeypatch.setattr("torchsan.checks.device.non_leaf_parameter._is_moved_leaf", None)
    verdict = check("""
        nn.Module().table = torch.ones(1)
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    """)
    assert (verdict.outcome, verdict.steps, verdict.exit_status()) == (Outcome.INTERNAL_ERROR, 1, 4)


def test_fault_in_the_probe_is_reported_and_training_goes_on(check, monkeypatch):
    monkeypatch.setattr("torchsan.probe.distributed.replicas.Replicas.on_step", lambda self, step: 1 / 0)
    verdict = check("""
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        optimizer.step(), optimizer.step()
    """)
    assert (verdict.outcome, verdict.steps, verdict.command_status) == (Outcome.INTERNAL_ERROR, 2, 0)
