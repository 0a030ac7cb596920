"""One source of NaN or infinity, planted at a random line, step and micro-batch of a random model."""

import math

import pytest
from harness import marked_lines, verdict_on, write_script
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore")

HARMLESS = [
    "h = self.linear(h)",
    "h = self.block(h)",
    "h = self.norm(h)",
    "h = F.dropout(h, 0.2)",
    "h = h.clone().relu_() + h",
    "h = h + torch.randn_like(h) * 0.1",
    "h = (h @ h.T + self.mask).softmax(-1) @ h",
    "h = torch.cat(h.chunk(2, 1)[::-1], 1)",
    "h = h.clone(); h[:, 0] = h[:, 1] * 2",
    "h = torch.empty_like(h).copy_(h)",
    "h = torch.utils.checkpoint.checkpoint(self.block, h, use_reentrant=False)",
]
# `ok` is 1 before the step of the fault, and 0 in it.
PLANTED = [
    ("forward", "log", "h = h + (h.abs() * ok + ok).log()"),
    ("forward", "div", "h = h * ok / (h.abs() * ok + ok)"),
    ("forward", "sqrt", "h = (h.square() * ok + 2 * ok - 1).sqrt()"),
    ("forward", "exp", "h = (h.tanh() + 100 * (1 - ok)).exp()"),
    ("forward", "acos", "h = (h.tanh() / 2 + 2 * (1 - ok)).acos()"),
    ("forward", "rsqrt", "h = (h.square() * ok + ok).rsqrt()"),
    ("forward", "softmax", "h = h.masked_fill(torch.ones_like(h) > ok, -math.inf).softmax(-1)"),
    ("backward", "sqrt", "h = h + ((h - h.detach()).square() + ok).sqrt()"),
    ("backward", "pow", "h = h + ((h - h.detach()) + ok).pow(0.5)"),
    ("backward", "asin", "h = h + (h - h.detach() + 1 - ok).asin()"),
]
PROGRAM = """
import math, torch.utils.checkpoint
torch.manual_seed({seed})
device = "cuda" if torch.cuda.is_available() else "cpu"
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.linear, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.ELU(inplace=True), nn.Dropout(0.1))
        self.register_buffer("mask", torch.full((6, 6), -math.inf).triu(1))
    def forward(self, h, ok):
        h = self.first(h)
        {inside}
        return h
self = Net().to(device)
optimizer = torch.optim.Adam(self.parameters())
for step in range({step} + 2):
    optimizer.zero_grad()
    for part in range({parts}):
        ok = float((step, part) != ({step}, {part}))
        h = self(torch.randn(6, 8, device=device), ok)
        {outside}
        F.mse_loss(h, torch.rand_like(h)).backward()
    optimizer.step()
"""


@settings(max_examples=40, phases=[Phase.generate])
@given(
    lines=st.lists(st.sampled_from(HARMLESS), min_size=2, max_size=8),
    fault=st.sampled_from(PLANTED),
    places=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    step=st.sampled_from([0, 1, 3, 6, 19, 23, 37, 150]),
    micro_batches=st.tuples(st.integers(1, 4), st.integers(0, 3)),
    seed=st.integers(0, 99),
    gpus=st.integers(0, 1),
)
def test_the_planted_operation_is_named(tmp_path_factory, lines, fault, places, step, micro_batches, seed, gpus):
    phase, operator, line = fault
    position, end_of_forward = (math.floor(place * len(lines)) for place in places)
    lines = [*lines[:position], f"{line}  # cause", *lines[position:]]
    inside, outside = "\n        ".join(lines[:end_of_forward]), "\n        ".join(lines[end_of_forward:])
    folder = tmp_path_factory.mktemp("planted")
    parts, part = micro_batches[0], micro_batches[1] % micro_batches[0]
    source = PROGRAM.format(inside=inside, outside=outside, step=step, parts=parts, part=part, seed=seed)
    script = write_script(folder, source)

    (finding,) = verdict_on(folder, script, gpus).findings

    assert finding.rule.id == {"forward": "numeric/non-finite-value", "backward": "numeric/non-finite-gradient"}[phase]
    assert ({finding.cause.line}, finding.step) == (marked_lines(script), step)
    assert f"`{operator}`" in finding.message
