"""Each of autograd's refusals is traced to the line marked `# cause`. Where there is an edit, it mends the program."""

import textwrap

import pytest
import torch
from harness import marked_lines, torchrun, torchsan, verdict_on, write_script

from torchsan.findings.edit import apply_edits

pytestmark = pytest.mark.filterwarnings("ignore")
SET_UP = """import copy, random, torch; import torch.nn.functional as F; from torch import nn
from torch.utils.checkpoint import checkpoint
device = "cuda" if torch.cuda.is_available() else "cpu"
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
optimizer, x = torch.optim.SGD(net.parameters(), 0.01), torch.randn(8, 4, device=device)
"""
RECURRENT = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.LSTM(4, 4), nn.Linear(4, 1)
        def forward(self, x, state):
            out, state = self.rnn(x, state)
            return self.head(out), state
    model, hidden = Model().to(device), None
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        out, hidden = model(x, hidden)  # cause
        out.sum().backward({})
        optimizer.step()
"""
SCALER = "scaler = torch.amp.GradScaler(device)\n"


def scaled(body):
    return f"{SCALER}for _ in range(3):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"


MENDED = {
    "residual after relu": (
        "modified-in-place",
        """
        out = net(x).relu()
        out += x * 2  # cause
        out.sum().backward()
        """,
    ),
    "in-place module in a stock model": (
        "modified-in-place",
        """
        head = nn.Sequential(
            nn.Sigmoid(),
            nn.ReLU(True),  # cause
        )
        head(net(x)).sum().backward()
        """,
    ),
    "in-place function": (
        "modified-in-place",
        """
        out = F.dropout(net(x).softmax(1), 0.5, inplace=True)  # cause
        out.sum().backward()
        """,
    ),
    "first of two writes, to a part": (
        "modified-in-place",
        """
        probabilities = net(x).softmax(1)
        probabilities[:, 0] = 0  # cause
        probabilities[:, 1] = 0
        probabilities.sum().backward()
        """,
    ),
    "mask without a graph": (
        "modified-in-place",
        """
        mask = torch.ones(8, 4, device=device)
        out = net(x) * mask
        mask.mul_(2)  # cause
        out.sum().backward()
        """,
    ),
    "write in a step that is not sampled": (
        "modified-in-place",
        """
        for step in range(12):
            out = net(x).exp()
            if step == 11:
                out /= 2  # cause
            out.mean().backward()
            optimizer.step()
        """,
    ),
    "write before autograd.grad": (
        "modified-in-place",
        """
        out = net(x).sigmoid()
        out.clamp_(0.1, 0.9)  # cause
        torch.autograd.grad(out.sum(), list(net.parameters()))
        """,
    ),
    "loss computed before another's step": (
        "modified-in-place",
        """
        loss = net(x).square().mean()
        net(x).sum().backward()
        optimizer.step()  # cause
        loss.backward()
        """,
    ),
    "two losses": (
        "graph-freed",
        """
        out = net(x)
        for head in torch.sin, torch.cos:
            head(out).sum().backward()  # cause
        """,
    ),
    "hidden state": ("graph-carried-over", RECURRENT.format("")),
    "hidden state, with retain_graph": ("graph-carried-over", RECURRENT.format("retain_graph=True")),
    "running mean in a module": (
        "graph-carried-over",
        """
        class Centre(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.zeros(4))
            def forward(self, x):
                mean = 0.9 * self.mean + 0.1 * x.mean(0)
                self.mean = mean  # cause
                return x - mean
        centre = Centre().to(device)
        for _ in range(3):
            centre(net(x)).square().sum().backward()
            optimizer.step()
        """,
    ),
    "sum that is never reset": (
        "graph-carried-over",
        """
        loss = 0
        for _ in range(3):
            loss = loss + net(x).square().mean()  # cause
            loss.backward()
            optimizer.step()
        """,
    ),
    "update by hand": (
        "forbidden-write",
        """
        net(x).sum().backward()
        for weight in net.parameters():
            weight -= 0.1 * weight.grad  # cause
        """,
    ),
    "view of a bias": ("forbidden-write", "net[0].bias.view(2, 2)[:, -1] += 1  # cause"),
    "result of chunk": (
        "forbidden-write",
        """
        query, key = net(x).chunk(2, 1)
        query *= 0.5  # cause
        (query * key).sum().backward()
        """,
    ),
    "base of a chunk": (
        "forbidden-write",
        """
        out = net(x)
        query, key = out.chunk(2, 1)
        out += 1  # cause
        (query * key).sum().backward()
        """,
    ),
    "half, and then moved": (
        "half-gradients",
        """
        model = nn.Linear(4, 4)
        model.half()  # cause
        model.to(device)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device)
        with torch.autocast(device, torch.float16):
            scaler.scale(model(x).float().mean()).backward()
        scaler.step(optimizer)
        """,
    ),
    "reentrant checkpoint under grad": (
        "refused",
        """
        out = checkpoint(net, x.requires_grad_(), use_reentrant=True)  # cause
        torch.autograd.grad(out.sum(), x)
        """,
    ),
    "cache filled in inference mode": (
        "refused",
        """
        with torch.inference_mode():
            table = torch.arange(4.0, device=device).cos()  # cause
        (net(x) * table[None]).sum().backward()
        """,
    ),
}
NAMED = {
    "critic stepped early": (
        "modified-in-place",
        """
        for _ in range(2):
            first, second = net(x).sum(), net(x).square().sum()
            first.backward()
            optimizer.step()  # cause
            net[2].weight.data.clamp_(-1, 1)
            second.backward()
        """,
    ),
    "recurrence into one buffer": (
        "modified-in-place",
        """
        states = net(x)
        for t in range(1, 8):
            states[t] = states[t - 1] * net[0].bias  # cause
        states.sum().backward()
        """,
    ),
    "saved by a custom Function": (
        "modified-in-place",
        """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x * 2)[1])
            backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0])
        out = net(x)
        loss = Twice.apply(out).sum()
        out.zero_()  # cause
        loss.backward()
        """,
    ),
    "fake that is not detached": (
        "graph-freed",
        """
        critic = nn.Linear(4, 1).to(device)
        critic_optimizer = torch.optim.SGD(critic.parameters(), 0.1)
        fake = net(x)
        critic(x).mean().backward()
        critic(fake).mean().backward()  # cause
        critic_optimizer.step()
        (-critic(fake).mean()).backward()
        """,
    ),
    "gradient penalty": (
        "graph-freed",
        """
        out = net(x.requires_grad_()).sum()
        (slope,) = torch.autograd.grad(out, x)  # cause
        (out + slope.norm()).backward()
        """,
    ),
    "target made once, by a network": (
        "graph-carried-over",
        """
        target = net(x * 2)  # cause
        for _ in range(3):
            F.mse_loss(net(x), target).backward()
            optimizer.step()
        """,
    ),
    "argmax": (
        "no-graph",
        """
        with torch.no_grad():
            target = net(x)[:, 0]
        chosen = net(x).argmax(1)  # cause
        F.mse_loss(chosen.float(), target).backward()
        """,
    ),
    "losses rewrapped": (
        "no-graph",
        """
        losses = [net(row).sum() for row in x]
        loss = torch.tensor(losses, device=device)  # cause
        loss.mean().backward()
        """,
    ),
    "through numbers": (
        "no-graph",
        """
        value = net(x).sum().item()  # cause
        torch.tensor(value * 2).backward()
        """,
    ),
    "through NumPy": (
        "no-graph",
        """
        values = net(x).detach()  # cause
        torch.from_numpy(values.cpu().numpy() ** 2).mean().backward()
        """,
    ),
    "decorator": (
        "no-graph",
        """
        @torch.no_grad()  # cause
        def encode(x):
            return net(x)
        encode(x).square().mean().backward()
        """,
    ),
    "switched off for good": (
        "no-graph",
        """
        torch.set_grad_enabled(False)  # cause
        net(x)
        F.mse_loss(net(x), x).backward()
        """,
    ),
    "frozen, and then moved": (
        "no-graph",
        """
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        for weight in model.parameters():
            weight.requires_grad = False  # cause
        model.to(device)(x).sum().backward()
        """,
    ),
    "cache under a checkpoint": (
        "recomputation-differs",
        """
        class Block(nn.Module):
            past = None
            def forward(self, x):
                self.past = x if self.past is None else torch.cat([self.past, x])  # cause
                return (x @ self.past.T).tanh()
        checkpoint(Block(), net(x), use_reentrant=False).sum().backward()
        """,
    ),
    "branch under a checkpoint": (
        "recomputation-differs",
        """
        draws = iter([True, False])
        out = checkpoint(lambda x: net(x) if next(draws) else x.sin(), net(x), use_reentrant=False)  # cause
        out.sum().backward()
        """,
    ),
    "no update": (
        "scaler-out-of-order",
        scaled("""
        scaler.scale(net(x).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)  # cause
        """),
    ),
    "unscaled in each micro-batch": (
        "scaler-out-of-order",
        scaled("scaler.scale(net(x).sum()).backward()\nscaler.unscale_(optimizer)  # cause"),
    ),
    "loss not scaled": ("scaler-out-of-order", scaled("net(x).sum().backward()  # cause\nscaler.step(optimizer)")),
    "optimizer stepped itself": (
        "scaler-out-of-order",
        scaled("scaler.scale(net(x).sum() / 1e5).backward()\noptimizer.step()  # cause\nscaler.update()"),
    ),
    "cleared before the step": (
        "scaler-out-of-order",
        scaled("scaler.scale(net(x).sum()).backward()\noptimizer.zero_grad()  # cause\nscaler.step(optimizer)"),
    ),
    "deepcopy of a kept activation": ("refused", "net.last = net(x)  # cause\ncopy.deepcopy(net)"),
    "slice that was never used": (
        "refused",
        "torch.autograd.grad(net(x.requires_grad_()).sum(), x[:, 0])  # cause",
    ),
}


def errors_in(folder, script, gpus=1, **options):
    verdict = verdict_on(folder, script, gpus, **options)
    assert verdict.problems == []
    return [finding for finding in verdict.findings if finding.raises]


def finding_at_the_cause(folder, script, rule, gpus):
    (finding,) = errors_in(folder, script, gpus)
    assert (finding.rule.id, {finding.cause.line}) == (f"autograd/{rule}", marked_lines(script))
    return finding


@pytest.mark.parametrize("name", NAMED)
def test_error_is_traced_to_its_cause_on_the_cpu(tmp_path, name):
    rule, source = NAMED[name]
    finding_at_the_cause(tmp_path, write_script(tmp_path, source, prelude=SET_UP), rule, gpus=0)


@pytest.mark.parametrize("name", MENDED)
def test_error_on_a_gpu_is_mended_at_its_cause(tmp_path, name):
    rule, source = MENDED[name]
    script = write_script(tmp_path, source, prelude=SET_UP)
    finding = finding_at_the_cause(tmp_path, script, rule, gpus=1)
    exec(apply_edits(script.read_text(), finding.edits), {"__name__": "__main__"})


def test_cause_is_found_without_the_watch_for_nan(tmp_path):
    script = write_script(tmp_path, MENDED["residual after relu"][1], prelude=SET_UP)
    (finding,) = errors_in(tmp_path, script, disable=("numeric", "training"))
    assert {finding.cause.line} == marked_lines(script)


def test_error_that_the_script_expects_is_no_finding(check):
    verdict = check("""
        loss = torch.ones(2, requires_grad=True).exp().sum()
        loss.backward()
        try:
            loss.backward()
        except RuntimeError:
            pass
    """)
    assert (verdict.outcome, verdict.findings) == ("clean", [])


ON_RANKS = """
    torch.distributed.init_process_group("gloo")
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.scale = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Parameter(torch.ones(4))
        def forward(self, x):
            x = self.norm(self.first(x))
            {}
            return x
    model = nn.parallel.DistributedDataParallel(Model(), {}){}
    {}
    loss.backward()
"""
DDP = {
    "shared layer in two checkpoints": (
        "ready-twice",
        "x = checkpoint(self.first, x * self.scale, use_reentrant=True)  # cause",
        "",
        "",
        "loss = model(x).sum()",
    ),
    "weight used outside forward": (
        "ready-twice",
        "",
        "find_unused_parameters=True",
        "",
        "loss = (model(x) * model.module.scale).sum()  # cause",
    ),
    "two forward passes": (
        "modified-in-place",
        "x = x * self.scale",
        "",
        "  # cause",
        "loss = model(x).sum() + model(x).sum()",
    ),
}


@pytest.mark.parametrize("name", DDP)
def test_error_under_ddp_is_traced_to_its_cause(tmp_path, name):
    rule, *parts = DDP[name]
    if name == "two forward passes" and torch.__version__ >= "2.12":
        pytest.skip("later releases keep the buffers' versions")
    script = write_script(tmp_path, ON_RANKS.format(*parts), prelude=SET_UP)
    first = torchsan(tmp_path, "run", "--gpus", 0, *torchrun(2), script).report["findings"][0]
    assert (first["rule"], {first["cause"]["line"]}) == (f"autograd/{rule}", marked_lines(script))
