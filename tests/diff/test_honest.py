"""Correct programs get no finding, whatever the settings."""

import pytest
import torch
from harness import write_script
from recorded import SEEDED, compare, diff, record

from torchsan.findings import Outcome
from torchsan.recordings.reading import Recording

LOOP = """
for step in range(3):
    optimizer.zero_grad()
    loss = loss_of(step)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""
MODELS = {
    "convolutions with a bias that batch norm cancels": """
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.2),
            nn.ConvTranspose2d(8, 4, 2), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(scale_factor=1.5, mode="bilinear"),
            nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5),
        ).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        loss_of = lambda step: F.cross_entropy(model(torch.rand(8, 3, 12, 12) + 9), torch.randint(5, (8,)))
    """,
    "recurrent layers on packed NumPy data": """
        import numpy as np
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
        rng = np.random.default_rng(0)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.lstm = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.2, bidirectional=True)
                self.gru = nn.GRU(12, 5)
            def forward(self, x):
                packed = pack_padded_sequence(F.dropout(self.lstm(x)[0], 0.1), [5, 4, 4], batch_first=True)
                return pad_packed_sequence(self.gru(packed)[0])[0].float().log_softmax(-1)
        model = Net()
        optimizer = torch.optim.RMSprop(model.parameters())
        def loss_of(step):
            scores = model(torch.from_numpy(rng.normal(size=(3, 5, 4)).astype(np.float32)))
            return F.ctc_loss(scores, torch.tensor([[1, 2]] * 3), [5, 4, 4], [2, 2, 2])
    """,
    "attention with infinite masks, under checkpointing": """
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.tokens = nn.Embedding(20, 16, padding_idx=0)
                self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
            def forward(self, ids):
                mask = nn.Transformer.generate_square_subsequent_mask(6)
                x = checkpoint(self.layer, self.tokens(ids), mask, use_reentrant=False)
                scores = (x @ x.mT).masked_fill(mask < 0, -torch.inf)
                return F.scaled_dot_product_attention(*[(scores.softmax(-1) @ x)[:, None]] * 3) @ self.tokens.weight.T
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        def loss_of(step):
            ids = torch.randint(20, (4, 7))
            return F.cross_entropy(model(ids[:, :-1]).flatten(0, 2), ids[:, 1:].flatten(), label_smoothing=0.1)
    """,
    "a policy that samples its own next input": """
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, nesterov=True)
        state = torch.randn(32, 4)
        def loss_of(step):
            global state
            policy = torch.distributions.Categorical(logits=model(state))
            action = policy.sample()
            state = (3.9 * state + F.one_hot(action, 4) + policy.probs.detach() * 1e3).sin()
            return -(policy.log_prob(action) * state.topk(2).values.sum(1)).mean()
    """,
    "a gradient penalty, a custom function and sparse gradients, from a DataLoader": """
        class Rounded(torch.autograd.Function):
            forward = staticmethod(lambda context, x: (x * 4).round() / 4)
            backward = staticmethod(lambda context, incoming: incoming)
        table = nn.EmbeddingBag(30, 6, sparse=True)
        model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.Softplus(), nn.Linear(6, 1))
        nn.init.orthogonal_(model[2].weight)
        optimizer = torch.optim.Adagrad(model.parameters())
        batches = iter(torch.utils.data.DataLoader(torch.randint(30, (24, 3)), batch_size=8, shuffle=True))
        def loss_of(step):
            x = Rounded.apply(table(next(batches)))
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            spread = torch.vmap(torch.outer)(x, x).mean(0) + torch.eye(6)
            return (slope.norm(dim=1) - 1).square().mean() + spread.logdet() + torch.linalg.eigvalsh(spread).max()
    """,
}
SETTINGS = ["threads=2 mkldnn=off flush-denormal", "fp64", "autocast=bf16"]


@pytest.mark.parametrize("source", MODELS.values(), ids=MODELS)
def test_honest_program_agrees_with_itself_under_other_settings(tmp_path, source):
    script = write_script(tmp_path, source + LOOP.replace("\n", "\n        "), prelude=SEEDED)
    plain = record(tmp_path / "plain", script)
    # Many processors have no LSTM kernel for bfloat16.
    for number, settings in enumerate(SETTINGS[: 2 if "LSTM" in source else None]):
        other = record(tmp_path / str(number), script, *settings.split())
        verdict = compare(plain, other)
        assert (verdict.findings, verdict.problems, verdict.steps) == ([], [], 3), settings
        assert "equally far" not in verdict.headline
        ours, theirs = verdict.charts[0].series
        assert ours.values[0] == pytest.approx(theirs.values[0], rel=0.05 if "bf16" in settings else 1e-4)


SMALL = """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    own = torch.Generator(device).manual_seed(3)
    for step in range(3):
        optimizer.zero_grad()
        x = torch.randn(16, 4, device=device) + torch.rand(4, device=device, generator=own)
        x += torch.rand(16, 4, out=torch.empty(0, device=device))
        model(x[torch.randperm(16, device=device)[:8]]).square().mean().backward()
        optimizer.step()
    torch.save(model.cpu().state_dict(), __file__ + ".pt")
"""


def test_recording_leaves_the_results_as_they_are(tmp_path):
    script = write_script(tmp_path, SMALL, prelude=SEEDED)
    exec(compile(script.read_text(), script, "exec"), {"__file__": str(script)})
    plain = torch.load(f"{script}.pt")
    record(tmp_path / "recorded", script)
    torch.testing.assert_close(torch.load(f"{script}.pt"), plain, rtol=0, atol=0)


@pytest.mark.parametrize("setting", ["fp64", "gpus=1", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_sides_get_the_same_draws(tmp_path, setting):
    if setting == "cuda" and not torch.cuda.is_available():
        pytest.skip("no real GPU")
    on_cpu = write_script(tmp_path, SMALL.replace("torch.cuda.is_available()", "False"), "cpu.py", prelude=SEEDED)
    script = on_cpu if setting == "fp64" else write_script(tmp_path, SMALL, prelude=SEEDED)
    verdict = compare(record(tmp_path / "a", on_cpu), record(tmp_path / "b", script, setting))
    assert verdict.outcome == Outcome.CLEAN
    ours, theirs = verdict.charts[0].series
    assert ours.values == pytest.approx(theirs.values, rel=1e-4)
    assert ("says nothing about a GPU's arithmetic" in verdict.headline) == (setting == "gpus=1")
    assert (torch.load(f"{script}.pt")["0.weight"].dtype is torch.float64) == (setting == "fp64")


def test_steps_are_counted_without_an_optimizer(tmp_path):
    script = write_script(
        tmp_path,
        """
        weight = torch.ones(3, requires_grad=True)
        for step in range(4):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.25 * weight.grad
                weight.grad.zero_()
        """,
    )
    verdict = diff(script, b="fp64")
    assert (verdict.outcome, verdict.steps) == (Outcome.CLEAN, 4)
    assert verdict.charts[0].series[0].values == [3, 3 / 4, 3 / 16, 3 / 64]


def test_sum_that_cancels_in_float64_may_leave_any_rest(tmp_path):
    source = "x = torch.randn(50_000).double() / 3; torch.cat([x, -x.flip(0)]).sum()"
    verdict = diff(write_script(tmp_path, source, prelude=SEEDED), "threads=1", "threads=3")
    assert (verdict.findings, verdict.problems) == ([], [])


def test_fast_convolution_is_no_fault(tmp_path):
    script = write_script(tmp_path, "F.conv2d(torch.randn(16, 8, 6, 6), torch.randn(8, 8, 3, 3))", prelude=SEEDED)
    assert diff(script, b="mkldnn=off").outcome == Outcome.CLEAN


@pytest.mark.parametrize(
    "loss", ["multilabel_margin_loss(x, F.pad(y[:, None], (0, 19), value=-1))", "multi_margin_loss(x, y)"]
)
def test_scores_on_a_hinge_may_fall_either_way(tmp_path, loss):
    source = f"""
        x, y = (torch.randint(-10, 10, (64, 20)) / 10).requires_grad_(), torch.randint(20, (64,))
        F.{loss}.backward()
    """
    script = write_script(tmp_path, source, prelude=SEEDED)
    (process,) = Recording(str(record(tmp_path / "a", script))).processes
    assert (process.summary.misses, process.summary.unrefereed) == ([], {})


def test_what_float64_cannot_judge_is_named(tmp_path):
    verdict = diff(write_script(tmp_path, "torch.linalg.svd(torch.eye(3) * 2)"))
    assert verdict.outcome == Outcome.CLEAN
    assert "cannot judge `_linalg_svd`" in verdict.headline


def test_overflow_and_nan_in_the_script_are_no_kernel_faults(tmp_path):
    source = """
        x = torch.tensor([1e30, -1e30, 0.0, 1e-42, torch.nan, torch.inf], requires_grad=True)
        for y in x * x, x.exp(), x.sqrt(), 1 / x, x.softmax(0), x[:4].norm(), x[:4] @ x[:4], x[:4].var(), x.log():
            y.sum().backward()
        x.long(), x.half(), x.sort(), x.argmax(), F.layer_norm(x[:4], [4]), x[:4].cumprod(0)
    """
    verdict = diff(write_script(tmp_path, source), b="fp64")
    assert (verdict.findings, verdict.problems) == ([], [])
