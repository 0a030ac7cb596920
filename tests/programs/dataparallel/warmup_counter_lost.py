"""A layer counts its forward passes in a Python integer to ramp itself in, and each replica's count is thrown away.

rule: dataparallel/lost-state
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class FadeIn(nn.Module):
    def __init__(self, dim, warmup=4):
        super().__init__()
        self.branch = nn.Linear(dim, dim)
        self.warmup = warmup
        self.calls = 0

    def forward(self, x):
        alpha = min(1.0, self.calls / self.warmup)
        if self.training and not FIXED:
            self.calls += 1  # cause
        return x + alpha * self.branch(x)


torch.manual_seed(0)
core = nn.Sequential(nn.Linear(4, 8), FadeIn(8), nn.Linear(8, 1))
model = nn.DataParallel(core).cuda()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(6):
    x = torch.randn(8, 4).cuda()
    opt.zero_grad()
    F.mse_loss(model(x), x[:, :1]).backward()
    opt.step()
    if FIXED:
        core[1].calls += 1
print("calls", core[1].calls)
