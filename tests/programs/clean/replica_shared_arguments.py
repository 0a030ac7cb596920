"""Options meant for every replica are passed whole, one list as long as the batch by chance, and the per-GPU losses
are averaged.

gpus: 2
"""

from collections import namedtuple

import torch
import torch.nn as nn
import torch.nn.functional as F

Output = namedtuple("Output", "loss taps attention")


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, batch, layer_scales, mode="train", temperature=1.0):
        h, taps = batch["x"], []
        for layer, scale in zip(self.layers, layer_scales, strict=True):
            h = h + scale * layer(h).tanh()
            taps.append(h)
        loss = F.cross_entropy(h / temperature, batch["y"]) if mode == "train" else None
        return Output(loss, taps, None)


torch.manual_seed(0)
model = nn.DataParallel(Deep()).cuda()
opt = torch.optim.Adam(model.parameters())
for _ in range(4):
    batch = {"x": torch.randn(4, 5), "y": torch.randint(5, (4,))}
    out = model(batch, [1.0, 0.5, 0.5, 0.25], mode="train", temperature=2.0)
    assert out.loss.shape == (2,) and out.attention is None
    assert all(t.shape == (4, 5) and t.device == torch.device("cuda:0") for t in out.taps)
    opt.zero_grad()
    out.loss.mean().backward()
    opt.step()
