"""A coupling layer assembles its output in a fresh CPU tensor, so the next layer gets a CPU input.

rule: device/output-left-gpu
gpus: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Coupling(nn.Module):
    def __init__(self, size, flip):
        super().__init__()
        self.flip = flip
        self.net = nn.Sequential(nn.Linear(size // 2, 32), nn.LeakyReLU(), nn.Linear(32, size // 2), nn.Tanh())

    def forward(self, x):
        if FIXED:
            z = torch.zeros_like(x)
        else:
            z = torch.zeros(x.size())  # cause
        moved, kept = (1, 0) if self.flip else (0, 1)
        log_scale = self.net(x[:, kept::2])
        z[:, moved::2] = x[:, moved::2] * log_scale.exp()
        z[:, kept::2] = x[:, kept::2]
        return z, log_scale.sum(dim=1)


class Flow(nn.Module):
    def __init__(self, size, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Coupling(size, flip=index % 2 == 1) for index in range(depth))

    def forward(self, x):
        log_det = 0
        for block in self.blocks:
            x, block_log_det = block(x)
            log_det = log_det + block_log_det
        return x, log_det


torch.manual_seed(0)
flow = Flow(size=16, depth=4).to(0)
optimizer = torch.optim.Adam(flow.parameters(), lr=1e-3)

for step in range(5):
    z, log_det = flow(torch.randn(32, 16).to(0))
    loss = (0.5 * z.square().sum(dim=1) - log_det).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
