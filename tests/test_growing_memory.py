"""Memory that grows is traced to the line marked `# cause`, and memory that only looks as if it did is left alone."""

import re

import pytest
import torch
from harness import marked_lines, verdict_on, write_script

from torchsan.compat.graphs import node_of
from torchsan.compat.internals import all_tensors
from torchsan.findings.edit import apply_edits

pytestmark = pytest.mark.filterwarnings("ignore")
SET_UP = """import collections, copy, random, torch, weakref; import torch.nn.functional as F; from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
def build():
    net = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).to(device)
    return net, torch.optim.SGD(net.parameters(), 0.01)
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def batches(count):
    return (torch.randn(64, 32, device=device) for _ in range(count))
net, optimizer = build()
loader = torch.utils.data.DataLoader(torch.randn(256, 32), 64)
"""
MENDED = {
    "running loss": """
        total = 0
        for x in batches(4):
            loss = net(x).square().mean()
            update(loss * 2)
            total += loss * len(x)  # cause
            mean = total / 4
        """,
    "losses in a dict of lists": """
        history = {"loss": [], "norm": []}
        for x in batches(5):
            loss = net(x).square().mean()
            update(loss)
            history["norm"].append(x.norm().item())
            history["loss"].append(loss)  # cause
        """,
    "meter": """
        class Meter:
            def __init__(self):
                self.sum = 0
            def update(self, value):
                self.sum = self.sum + value  # cause
        def train():
            meter = Meter()
            for x in batches(5):
                loss = net(x).square().mean()
                meter.update(loss)
                update(loss)
        train()
        """,
    "hook": """
        seen = []
        def hook(module, inputs, output):
            seen.append(output.mean())  # cause
        net[0].register_forward_hook(hook)
        for x in batches(5):
            update(net(x).square().mean())
        """,
    "validation": """
        def validate():
            net.eval()
            outputs = []
            for x in batches(12):
                outputs.append(net(x).cpu())  # cause
            net.train()
            return torch.cat(outputs).mean().item()
        for x in batches(2):
            update(net(x).square().mean())
            validate()
        """,
    "inference after training, without eval": """
        for x in batches(6):
            update(net(x).square().mean())
        error = 0
        for x in batches(16):
            error = error + net(x).abs().mean()  # cause
        """,
}
KEPT = {
    **MENDED,
    "queue of keys": """
        queue = torch.zeros(0, 32, device=device)
        for x in batches(5):
            keys = net(x)
            update((keys @ queue.detach().T).sum() + keys.square().mean())
            queue = torch.cat([keys, queue])[:64]  # cause
        """,
    "moving average in a buffer": """
        net.register_buffer("centre", torch.zeros(32, device=device))
        for x in batches(5):
            out = net(x)
            net.centre.mul_(0.9).add_(0.1 * out.mean(0))  # cause
            update(out.square().mean())
        """,
    "sum of losses with no optimizer": """
        del optimizer
        total = 0
        for x in batches(9):
            loss = net(x).square().mean()
            loss.backward()
            total += loss  # cause
        """,
    "function that is given all the data": """
        def predict(data):
            scores = []
            for x in data.split(64):
                scores.append(net(x))  # cause
            return torch.cat(scores).argmax(1)
        predict(torch.cat(list(batches(12))))
        """,
    "cache that no variable leads to": """
        import functools
        remember = functools.cache(lambda value: None)
        for x in batches(8):
            out = net(x)  # cause
            remember(out)
            update(out.square().mean())
        """,
}
GROWING = {
    "outputs that are kept from a late step on": """
        kept = []
        for step, x in enumerate(batches(260)):
            update((out := net(x)).square().mean())
            if step >= 70:
                kept.append(out.detach())  # cause
            if step == 99:
                net(x[:3])
        """,
    "hooks that hold masks, beside a rollout": """
        for epoch in range(5):
            mask = torch.rand(256, 256, device=device)  # cause
            net[0].weight.register_hook(mask[:32, :32].mul)
            for x in loader:
                losses = [net(x.to(device)).square().mean() for _ in range(12)]
                update(sum(losses))
        """,
    "features of which only the last is read": """
        features = []
        net[1].register_forward_hook(lambda module, inputs, output: features.append(output.detach()))  # cause
        for x in batches(4):
            update(F.mse_loss(net(x), features[-1]))
        """,
    "predictions that are never cleared": """
        predictions = []
        for epoch in range(3):
            for x in loader:
                out = net(x.to(device))
                update(out.square().mean())
                predictions.append(out.detach())  # cause
            torch.cat(predictions).mean()
        """,
    "tensor that grows with each evaluation": """
        net.seen = torch.zeros(0, 32, device=device)
        for epoch in range(3):
            net.train()
            for x in batches(2):
                update(net(x).square().mean())
            net.eval()
            with torch.no_grad():
                net.seen = torch.cat([net.seen, net(x)])  # cause
        """,
    "folds that one Accelerator prepares": """
        import accelerate
        accelerator = accelerate.Accelerator()
        for fold in range(3):
            net, optimizer = build()
            net, optimizer = accelerator.prepare(net, optimizer)  # cause
            accelerator.backward(net(next(batches(1))).square().mean())
            optimizer.step()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        """,
    "folds": """
        results = {}
        for fold in range(3):
            net, optimizer = build()
            update(net(next(batches(1))).square().mean())
            results[fold] = {"model": net, "score": 0.5}  # cause
        max(results.values(), key=lambda result: result["score"])["model"](next(batches(1))).detach()
        """,
    "features of which only the first is read, and their number": """
        features = []
        net[1].register_forward_hook(lambda module, inputs, output: features.append(output.detach()))  # cause
        for x in batches(10):
            update(F.mse_loss(net(x), features[0]))
            assert len(features) > 0
        """,
    "list that all instances share": """
        class Log:
            outputs = []
            def add(self, output):
                self.outputs.append(output.detach())  # cause
        for x in batches(6):
            update((out := net(x)).square().mean())
            Log().add(out)
        """,
    "metric that is never reset": """
        import torchmetrics
        metric = torchmetrics.CatMetric(nan_strategy="disable").to(device)
        for epoch in range(3):
            for x in loader:
                update((out := net(x.to(device))).square().mean())
                metric.update(out.detach())  # cause
            metric.compute()
        """,
    "models that a cached function keeps": """
        import functools
        size_of = functools.cache(lambda model: sum(weight.numel() for weight in model.parameters()))
        for fold in range(4):
            net = nn.Linear(32, 256).to(device)  # cause
            optimizer = torch.optim.SGD(net.parameters(), 1 / size_of(net))
            update(net(next(batches(1))).square().mean())
        """,
}
CORRECT = {
    "outputs gathered under a teacher that was once trained": """
        for x in batches(5):
            update(net(x).square().mean())
        teacher, outputs, students = net.eval(), [], [build(), build()]
        for x in batches(20):
            with torch.no_grad():
                target = teacher(x)
            for net, optimizer in students:
                update(F.mse_loss(out := net(x), target))
                outputs.append(out.detach())
        torch.cat(outputs).std()
        """,
    "latest and best losses": """
        state = {"first": None, "last": None}
        for step, x in enumerate(batches(9)):
            previous, loss = state["last"], net(x).square().mean()
            state["last"], state["first"] = loss, loss if step == 0 else state["first"]
            update(loss)
        """,
    "rollouts, the last of which is dropped": """
        for episode in range(4):
            terms = []
            for x in batches(20):
                terms.append(net(x).mean())
            if episode < 3:
                update(torch.stack(terms).square().sum())
        """,
    "actor that waits while its critic steps": """
        actor, actor_optimizer = build()
        for episode in range(2):
            terms = []
            for x in batches(6):
                value = net(x)
                terms.append(actor(x).mean() * value.mean().detach())
                update(value.square().mean())
            sum(terms).backward()
            actor_optimizer.step()
        """,
    "truncated backpropagation": """
        cell = nn.GRUCell(32, 32).to(device)
        optimizer, state = torch.optim.SGD(cell.parameters(), 0.01), torch.zeros(64, 32, device=device)
        for chunk in range(5):
            state, loss = state.detach(), 0
            for x in batches(12):
                state = cell(x, state)
                loss += state.square().mean()
            update(loss)
        """,
    "micro-batches": """
        for step in range(4):
            losses = []
            optimizer.zero_grad()
            for x in batches(10):
                losses.append(net(x).square().mean())
                losses[-1].backward()
            optimizer.step()
        """,
    "inner loop with create_graph": """
        for task in range(4):
            fast = dict(net.named_parameters())
            for x in batches(10):
                loss = torch.func.functional_call(net, fast, x).square().mean()
                slopes = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
                fast = {name: weight - 0.1 * slope for (name, weight), slope in zip(fast.items(), slopes)}
            update(torch.func.functional_call(net, fast, x).square().mean())
        """,
    "validation with gradients that keeps numbers": """
        net.eval()
        total = sum(net(x).mean().item() for x in batches(40))
        """,
    "replay buffers and caches": """
        recent, replay, cache, ring = collections.deque(maxlen=1000), [], {}, []
        random.seed(0)
        for epoch in range(4):
            for x in loader:
                x, key = x.to(device), int(random.expovariate(0.2))
                recent.append(x * 1)
                replay.append((x * 2, x * 3))
                ring.append(x * 4)
                if len(ring) > 12:
                    del ring[0]
                if key not in cache:
                    cache[key] = x * 5
                update(net(random.choice(replay)[0] + cache[key]).square().mean())
        """,
    "ring buffer with a counter of its own": """
        ring, count = [], 0
        random.seed(0)
        for epoch in range(4):
            for x in loader:
                if count < 1000:
                    ring.append(x.to(device))
                else:
                    ring[count % 1000] = x.to(device)
                count += 1
                update(net(ring[random.randrange(count)]).square().mean())
        """,
    "replay buffer that is one tensor, and a cache that no variable leads to": """
        import functools
        replay, mask = torch.zeros(0, 32, device=device), functools.cache(lambda _: torch.rand(64, 32, device=device))
        for epoch in range(4):
            for step, x in enumerate(loader):
                replay = torch.cat([replay, x.to(device)])
                update(net(replay[torch.randint(len(replay), (64,))] * mask(step % 2 * epoch)).square().mean())
        """,
    "outputs that are saved, listed or printed at the end": """
        import io, pickle
        saved, pickled, listed, printed = [], [], [], []
        for x in batches(9):
            update((out := net(x)).square().mean())
            for each in saved, pickled, listed, printed:
                each.append(out.detach() * 1)
        torch.save(saved, io.BytesIO()), pickle.dumps(pickled), [each.tolist() for each in listed], str(printed)
        """,
    "history of an optimizer": """
        optimizer = torch.optim.LBFGS(net.parameters(), 0.1, max_iter=1)
        for epoch in range(4):
            for x in loader:
                def closure():
                    optimizer.zero_grad()
                    (loss := net(loader.dataset.to(device)).square().mean()).backward()
                    return loss
                optimizer.step(closure)
        """,
    "long run that consults a bank inside its model, and gathers outputs": """
        class Banked(nn.Module):
            def __init__(self):
                super().__init__()
                self.net, self.bank = net, []
            def forward(self, x):
                self.bank.append(x * 1)
                return self.net(x + self.bank[len(self.bank) // 2])
        model, outputs = Banked(), []
        for x in batches(100):
            update((out := model(x)).square().mean())
            outputs.append(out.detach())
        torch.cat(outputs)
        """,
    "folds that leave only garbage": """
        for fold in range(4):
            net, optimizer = build()
            net.itself = [net]
            update(net(next(batches(1))).square().mean())
        """,
    "ever wider trials that are moved back to the CPU": """
        for width in 256, 512, 1024:
            net = nn.Sequential(nn.Linear(32, width), nn.Linear(width, 32))
            optimizer = torch.optim.SGD(net.to(device).parameters(), 0.01)
            for x in batches(int(width < 1024)):
                update(net(x).square().mean())
            net.cpu()
            torch.cuda.memory_allocated()
        """,
    "micro-batches with no optimizer": """
        for step in range(3):
            losses = []
            for x in batches(8):
                losses.append(net(x).square().mean())
                losses[-1].backward()
        """,
    "a pass for each class of one batch": """
        def predict(x):
            scores = []
            for label in range(10):
                scores += [net(x + label).square().mean(1)]
            return torch.stack(scores, 1).argmax(1)
        update(net(next(batches(1))).square().mean())
        predict(next(batches(1)))
        """,
    "ensembles of folds and of snapshots": """
        members, snapshots = [], []
        for fold in range(4):
            net, optimizer = build()
            for x in loader:
                update(net(x.to(device)).square().mean())
            members.append(net)
            snapshots.append(copy.deepcopy(net.state_dict()))
        sum(member(x.to(device)) for member in members)
        for snapshot in snapshots:
            net.load_state_dict(snapshot)
        """,
    "metrics gathered for an epoch": """
        losses, kept_on_cpu, gathered = [], [], []
        for epoch in range(4):
            for x in loader:
                out = net(x.to(device))
                update(loss := out.square().mean())
                gathered.append(out.detach())
                losses.append(loss.detach())
                kept_on_cpu.append(out.detach().cpu())
            torch.cat(gathered).mean()
            gathered.clear()
        """,
    "one long epoch, beside a loader that is cycled": """
        def cycle():
            while True:
                yield from loader
        gathered, other = [], cycle()
        for x in torch.utils.data.DataLoader(torch.randn(64 * 18, 32), 64):
            out = net(x.to(device) + next(other).to(device))
            update(out.square().mean())
            gathered.append(out.detach())
        torch.cat(gathered).mean()
        """,
    "what the script drops is freed, and its locals() stay its own": """
        def train():
            settings = locals()
            for x in batches(4):
                update(net(x).square().mean())
            assert settings == {}
        def drop():
            large = torch.ones(8, device=device)
            alive = weakref.ref(large)
            train()
            del large
            assert alive() is None
        drop()
        """,
}


def memory_findings(folder, script, gpus=1):
    verdict = verdict_on(folder, script, gpus)
    assert (verdict.command_status, verdict.problems) == (0, [])
    return [finding for finding in verdict.findings if finding.rule.family == "memory"]


@pytest.mark.parametrize("name", KEPT)
def test_kept_graph_is_traced_to_its_keeper_on_the_cpu(tmp_path, name):
    script = write_script(tmp_path, KEPT[name], prelude=SET_UP)
    (finding,) = memory_findings(tmp_path, script, gpus=0)
    assert (finding.rule.id, {finding.cause.line}) == ("memory/graph-kept", marked_lines(script))


@pytest.mark.parametrize("name", MENDED)
def test_edit_lets_go_of_the_graph(tmp_path_factory, name):
    before, after = tmp_path_factory.mktemp("before"), tmp_path_factory.mktemp("after")
    script = write_script(before, MENDED[name], prelude=SET_UP)
    (finding,) = memory_findings(before, script)
    assert {finding.cause.line} == marked_lines(script)
    assert (
        memory_findings(after, write_script(after, apply_edits(script.read_text(), finding.edits), prelude=""), 0) == []
    )


@pytest.mark.parametrize("name", GROWING)
def test_growth_is_traced_to_the_line_that_adds(tmp_path, name):
    for package in re.findall("import (accelerate|torchmetrics)", GROWING[name]):
        pytest.importorskip(package)
    script = write_script(tmp_path, GROWING[name], prelude=SET_UP)
    (finding,) = memory_findings(tmp_path, script)
    assert (finding.rule.id, {finding.cause.line}) == ("memory/growth", marked_lines(script))


def test_forecast_counts_what_each_step_adds(tmp_path):
    script = write_script(tmp_path, GROWING["features of which only the last is read"], prelude=SET_UP)
    (note,) = memory_findings(tmp_path, script)[0].notes
    assert "8.00 KiB more with each step" in note
    capacity, step = re.search(r"of ([\d.]+) GiB by step ([\d,]+)", note).groups()
    assert int(step.replace(",", "")) == pytest.approx(float(capacity) * 2**30 / 8192, rel=1e-3)


def test_growth_over_steps_is_only_remarked_on_if_the_run_is_cut_short(tmp_path):
    script = write_script(tmp_path, GROWING["list that all instances share"], prelude=SET_UP)
    verdict = verdict_on(tmp_path, script, 1, steps=5)
    (remark,) = verdict.remarks
    assert not verdict.findings and remark.startswith("`Log.outputs` grew by 8.00 KiB with each step")


@pytest.mark.parametrize("name", CORRECT)
def test_look_alike_is_no_fault(tmp_path, name):
    assert memory_findings(tmp_path, write_script(tmp_path, CORRECT[name], prelude=SET_UP)) == []


def test_kept_graphs_explain_running_out_of_memory(tmp_path):
    script = write_script(tmp_path, MENDED["validation"].replace("12", "500"), prelude=SET_UP)
    first = verdict_on(tmp_path, script, 1, gpu_memory=1 << 20).findings[0]
    assert (first.rule.id, first.severity, {first.cause.line}) == ("memory/graph-kept", "error", marked_lines(script))


@pytest.mark.parametrize("has_other_pile", [False, True])
def test_what_kept_graphs_hold_is_not_reported_again_as_growth(tmp_path, has_other_pile):
    source = f"""
        total, snapshots = 0, []
        for epoch in range(4):
            snapshots += [torch.randn(256, 256, device=device) for _ in range({2 * has_other_pile})]
            for x in loader:
                update(net(x.to(device)).square().mean())
                total += net(x.to(device).repeat(4, 1)).square().mean()
        """
    findings = memory_findings(tmp_path, write_script(tmp_path, source, prelude=SET_UP))
    assert sorted(each.rule.id for each in findings) == ["memory/graph-kept", *["memory/growth"] * has_other_pile]


def test_losses_are_the_same_with_both_families_off(tmp_path_factory, capsys):
    source = """
        torch.manual_seed(0)
        net, optimizer = build()
        for x in batches(6):
            out = net(x)
            part = out[:, :8]
            part.mul_(2)
            update(loss := (out.relu() * out).mean() + part.sum() * out.std())
            print(loss.item().hex())
    """
    printed = []
    for disable in (), ("autograd", "memory"):
        folder = tmp_path_factory.mktemp("run")
        verdict_on(folder, write_script(folder, source, prelude=SET_UP), 1, disable=disable)
        printed.append(capsys.readouterr().out.split())
    assert len(printed[0]) == 6
    assert printed[0] == printed[1]


def test_a_tensor_that_only_a_graph_holds_survives_being_listed():
    loss = torch.ones(1, requires_grad=True) * torch.full((7,), 12345.0)
    listed = all_tensors()
    del loss
    assert all(node_of(each) is None or each.requires_grad for each in listed)
