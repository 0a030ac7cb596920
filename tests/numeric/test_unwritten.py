"""Memory that was never written, whatever it holds, and the correct code that looks like it."""

import random

import pytest
import torch
from harness import marked_lines

from torchsan.probe.tensors.regions import Region, Share

SETUP = """
    import copy, ctypes, io
    x = torch.ones(8, 4, device="cuda")
    def train(model, batch=x):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    class Scaled(nn.Linear):
        def __init__(self, scale):
            super().__init__(4, 4)
            self.register_buffer("scale", scale, persistent=False)
        def forward(self, x):
            return super().forward(x) * self.scale
"""
UNWRITTEN = {
    "`weight` is used, but was never": "train(nn.utils.skip_init(nn.Linear, 4, 4, bias=False).cuda())  # cause",
    "`scale` is used, but was never": """
    with torch.device("meta"):
        model = Scaled(torch.ones(4))
    model.to_empty(device="cuda")  # cause
    model.load_state_dict(Scaled(torch.ones(4)).state_dict())
    with torch.inference_mode():
        model(x).cpu().numpy()
    """,
    "`scale` is used, but not all": """
    scale = torch.FloatTensor(4)  # cause
    scale[:3] = 1
    train(nn.DataParallel(copy.deepcopy(Scaled(scale)).cuda()))
    """,
    "`0.weight` is used": """
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight = nn.Parameter(model[0].weight.data.new(4, 4))  # cause
    with torch.autocast("cuda"):
        train(model.cuda())
    """,
    "`total` is used": """
    total = x.new_empty(4)  # cause
    total.index_add_(0, torch.tensor([0, 1], device="cuda"), x[0, :2])
    print(total)
    """,
    "`scores` is used, but not all": """
    scores = torch.empty(8, 4)  # cause
    for start in range(0, 6, 3):
        scores[start : start + 3] = x[:3]
    print(f"{scores.mean():.2f}")
    """,
    "`average` is used": """
    average = torch.empty_like(x)  # cause
    average.mul_(0.9).add_(x)
    torch.save(average, io.BytesIO())
    """,
    "`mask` is used": """
    mask = torch.empty(8, 4, dtype=torch.bool, device="cuda")  # cause
    x.masked_fill(mask, 0).sum().item()
    """,
    "`positions` is used": """
    positions = torch.empty(4, dtype=torch.long, device="cuda")  # cause
    nn.Embedding(4, 4).cuda()(positions)
    """,
}
WRITTEN = {
    "by columns": "out = x.new_empty(8, 4)\n    for at in range(4): out[:, at] = 1\n    out.sum().item()",
    "by many columns": "out = x.new_empty(999, 2)\n    for at in range(2): out[:, at] = 1\n    out.sum().item()",
    "by masks": "out, mask = torch.empty_like(x), x > 0; out[mask] = 1; out[~mask] = 0; out.sum().item()",
    "by indices": "out = torch.empty(4); out[torch.randperm(4)] = torch.ones(4); print(out)",
    "as out": "out = torch.empty_like(x); torch.add(x, 1, out=out); print(out)",
    "through NumPy": "out = torch.empty(8); view = out.numpy(); out[0] = 0; view[1:] = 1; print(out)",
    "through a pointer": "out = torch.empty(8); ctypes.memset(out.data_ptr(), 0, 32); print(out.add_(1))",
    "as bytes": "out = torch.empty(8); out.view(torch.uint8).zero_(); print(out)",
    "from data": "print(torch.Tensor([1, 2]), x.new([1, 2]), torch.LongTensor(range(3)), torch.Tensor(x.cpu()))",
    "ignored by beta": "torch.baddbmm(x.new_empty(1, 8, 8), x[None], x.T[None], beta=0).sum().item()",
    "only its shape": "torch.zeros_like(torch.empty(3)).sum().item()",
    "padding is moved, scaled and cut off": """
    padded = torch.cat([x, x.new_empty(2, 4)]).half().cpu().clone().div_(2)
    print(padded[:8], torch.stack([padded, padded], 1)[:8].sum(), padded.numpy()[:8])
    """,
    "replay buffer": """
    buffer = torch.empty(100, 4, device="cuda")
    buffer[:8] = x
    train(nn.Linear(4, 4).cuda(), buffer[torch.randint(8, (4,))])
    torch.save(buffer, io.BytesIO())
    """,
    "scores of a cache's empty slots are masked": """
    keys = x.new_empty(16, 4)
    keys[:8] = x
    (x @ keys.T).masked_fill(torch.arange(16, device="cuda") >= 8, -torch.inf).softmax(1).sum().item()
    """,
    "passes that measure": """
    model = nn.Linear(4, 4).cuda()
    print(model(torch.empty_like(x)).shape)
    model(torch.empty_like(x)).sum().backward()
    train(model)
    """,
    "loaded after a reparametrisation": """
    model = nn.utils.parametrizations.weight_norm(nn.utils.skip_init(nn.Linear, 4, 4))
    model.load_state_dict(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).state_dict())
    train(model.cuda())
    """,
    "an unused weight beside used ones": """
    model = nn.Linear(4, 4)
    model.spare = nn.Parameter(torch.empty(4))
    from torch.optim import swa_utils
    average = swa_utils.AveragedModel(model.cuda(), multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    for _ in range(2):
        train(model)
        average.update_parameters(model)
    average(x).sum().item()
    """,
}


@pytest.mark.parametrize("message", UNWRITTEN)
def test_tensor_and_line_are_named(check, tmp_path, message):
    verdict = check(f"{SETUP}\n    {UNWRITTEN[message].strip()}\n")
    first = verdict.findings[0]
    assert (first.rule.id, verdict.problems) == ("numeric/uninitialised", [])
    assert first.cause.line in marked_lines(tmp_path / "train.py")
    assert first.message.startswith(message)


@pytest.mark.parametrize("case", WRITTEN)
def test_memory_that_is_written_or_not_relied_on_is_clean(check, case):
    verdict = check(f"{SETUP}\n    {WRITTEN[case].strip()}\n")
    assert (verdict.problems, verdict.findings, verdict.outcome) == ([], [], "clean")


def test_regions_overlap_as_their_elements_do():
    draw, whole = random.Random(0), torch.arange(60).view(3, 4, 5)

    def view():
        cuts = [slice(draw.randrange(size), None, draw.choice([1, 1, 2])) for size in whole.shape]
        return whole[tuple(cuts)].permute(draw.sample(range(3), 3))

    for one, other in ((view(), view()) for _ in range(500)):
        inside = torch.isin(other.flatten(), one.flatten())
        assert Region.of(one).share_of(Region.of(other)) == Share(int(inside.any()) + int(inside.all()))
