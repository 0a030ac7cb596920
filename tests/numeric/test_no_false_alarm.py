"""Non-finite values that are there on purpose, and scale that is large but healthy."""

import textwrap

import pytest
from harness import verdict_on, write_script
from numeric.test_causes import SETUP

pytestmark = pytest.mark.filterwarnings("ignore")

HEALTHY = {
    "causal mask": """
        mask = torch.full((6, 4), -math.inf, device=device).triu(1)
        train(lambda _: ((model(x) + mask).softmax(-1) * x).sum())
        """,
    "missing targets left out": """
        target = torch.tensor([[1.0, math.nan, 0, 2]] * 6, device=device)
        known = ~target.isnan()
        train(lambda _: F.mse_loss(model(x)[known], target[known]))
        """,
    "missing inputs filled": """
        table = torch.randn(24, 4).masked_fill(torch.rand(24, 4) < 0.2, math.nan)
        for (rows,) in DataLoader(TensorDataset(table), 1):
            assert rows.isnan().sum() <= 4
            train(lambda _: model(rows.nan_to_num().to(device)).sum(), 1)
        """,
    "best loss so far": """
        model.register_buffer("best", torch.tensor(math.inf, device=device))
        print(f"best {model.best:.2f}", model.best.item())
        train(lambda _: F.cross_entropy(model(x), y))
        model.best.fill_(0.5)
        train(lambda _: F.cross_entropy(model(x), y))
        model.best.fill_(math.inf)
        train(lambda _: F.cross_entropy(model(x), y))
        """,
    "buffer that is filled later": """
        torch.use_deterministic_algorithms(True)  # Fills it with NaN.
        model.register_buffer("queue", torch.empty(8, 4, device=device))
        torch.use_deterministic_algorithms(False)
        def loss(step):
            model.queue[step] = x[0]
            return (model(x) @ model.queue[: step + 1].T.clone()).sum()
        train(loss)
        """,
    "cache that starts finite and is masked": """
        model.register_buffer("bias", torch.zeros(6, 4, device=device))
        def loss(step):
            if step == 1:
                model.bias.masked_fill_(torch.ones(6, 4, device=device).triu(1) > 0, -math.inf)
            return ((model(x) + model.bias).softmax(-1) * x).sum()
        train(loss)
        """,
    "what backward formulas mask": """
        def loss(step):
            out = model(x)
            return (out - out).norm() + torch.cdist(out, out).sum() + torch.xlogy(out.detach() * 0, out.exp()).sum()
        train(loss)
        """,
    "fully masked row in fused attention": """
        def loss(step):
            out = model(x)[None, None]
            return F.scaled_dot_product_attention(out, out, out, torch.ones(6, 6, device=device).tril(-1) > 0).sum()
        train(loss)
        """,
    "impossible alignment": """
        def loss(step):
            logs = model(x)[:, None].log_softmax(-1)
            return F.ctc_loss(logs, torch.ones(1, 6, dtype=torch.long, device=device), [6], [6], zero_infinity=True)
        train(loss)
        """,
    "the scaler finds its scale": """
        scaler = torch.amp.GradScaler(device, init_scale=2.0**24)
        for step in range(16):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            print(nn.utils.clip_grad_norm_(model.parameters(), 1).item())
            scaler.step(optimizer)
            scaler.update()
        """,
    "the run ends before the scaler has": """
        scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        """,
    "the script skips a bad batch": """
        for step in range(5):
            optimizer.zero_grad()
            loss = model(x)[y >= 4 * (step in (1, 4))].mean()
            if not torch.isfinite(loss):
                continue
            loss.backward()
            optimizer.step()
        """,
    "the script skips bad gradients": """
        for step in range(5):
            optimizer.zero_grad()
            (model(x) * (step != 2)).abs().sqrt().sum().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
        """,
    "the script repairs its gradients": """
        for step in range(5):
            optimizer.zero_grad()
            (model(x) * (step != 2)).abs().sqrt().sum().backward()
            for weight in model.parameters():
                weight.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
        """,
    "a metric of an absent class": """
        train(lambda _: F.cross_entropy(model(x), y))
        with torch.no_grad():
            print((model(x).argmax(1) == y)[y == 9].float().mean().item())
        """,
    "forbidden transitions": """
        transitions = nn.Parameter(torch.zeros(4, device=device))
        transitions.data[0] = -math.inf
        optimizer.add_param_group({"params": [transitions]})
        train(lambda _: (model(x) + transitions).logsumexp(1).sum())
        """,
    "an unrelated error beside a mask": """
        mask = torch.full((6, 4), -math.inf, device=device)
        try:
            torch.distributions.Normal(x, -1.0)
        except ValueError:
            train(lambda _: model(x).sum())
        """,
    "inputs that others refer to weakly": """
        import weakref
        references = []
        def loss(step):
            batch = torch.from_numpy(np.ones((6, 4), np.float32))
            references.extend(weakref.ref(batch, print) for _ in range(3))
            return model(batch.to(device)).sum()
        train(loss, 6)
        """,
    "trials in different units": """
        for scale in 1, 1e4:
            model = nn.Linear(4, 4).to(device)
            optimizer = torch.optim.Adam(model.parameters(), 0.01 * scale)
            train(lambda _: F.mse_loss(model(x), x * scale), 8)
        """,
    "a heavy term is switched on": """
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        train(lambda step: F.mse_loss(model(x), x) + (step > 20) * 1e5 * (model(x) - 3).square().mean(), 40)
        """,
    "perplexity of an untrained model": """
        train(lambda _: model(x).sum())
        with torch.no_grad():
            assert F.cross_entropy(model(x) * 1e4, y).exp().item() == math.inf
        """,
    "targets in large units": """
        optimizer = torch.optim.Adam(model.parameters(), 0.3)
        train(lambda step: F.mse_loss(model(x * 100), x * 1e5), 40)
        """,
    "one bad batch": """
        optimizer = torch.optim.Adam(model.parameters())
        train(lambda step: F.mse_loss(model(x), x * (1e4 if step == 5 else 1)), 10)
        """,
    "large weights between normalisations": """
        layers = [layer for i in range(6) for layer in (nn.Linear(64 if i else 4, 64), nn.LayerNorm(64))]
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for layer in model[::2]:
            nn.init.normal_(layer.weight)
        train(lambda _: F.cross_entropy(model(x), y))
        """,
    "growth that a layer of the script's own normalises, whatever its name": """
        class Rescale(nn.Module):
            def forward(self, h):
                return h / h.square().mean(1, keepdim=True).sqrt()
        model = nn.Sequential(*(nn.Linear(64 if i else 4, 64) for i in range(4)), Rescale()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for layer in model[:4]:
            nn.init.normal_(layer.weight)
        train(lambda _: F.cross_entropy(model(x), y))
        """,
    "a search for the learning rate": """
        import copy
        saved = copy.deepcopy(model.state_dict())
        best = math.inf
        for rate in torch.logspace(-3, 2, 30).tolist():
            optimizer.param_groups[0]["lr"] = rate
            train(lambda _: F.mse_loss(model(x), x), 1)
            best = min(best, loss := F.mse_loss(model(x), x).item())
            if loss > 4 * best:
                break
        model.load_state_dict(saved)
        """,
}


@pytest.mark.parametrize("gpus", [0, 1])
@pytest.mark.parametrize("name", HEALTHY)
def test_it_is_clean(name, gpus, tmp_path):
    verdict = verdict_on(tmp_path, write_script(tmp_path, SETUP + textwrap.dedent(HEALTHY[name])), gpus)
    assert (verdict.findings, verdict.problems, verdict.outcome) == ([], [], "clean")
