"""A Parameter moved with .cuda() is not registered, so the optimizer never sees it.

rule: device/non-leaf-parameter
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class GatedBlock(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.body = nn.Linear(dim, dim)
        self.gamma = nn.Parameter(torch.full((dim,), 0.1))
        if not FIXED:
            self.shift = nn.Parameter(torch.zeros(dim)).cuda()  # cause
        else:
            self.shift = nn.Parameter(torch.zeros(dim).cuda())

    def forward(self, x):
        return x + self.gamma * self.body(x) + self.shift


torch.manual_seed(0)
net = nn.Sequential(GatedBlock(6), nn.Tanh(), nn.Linear(6, 1)).cuda()
opt = torch.optim.Adam(net.parameters(), lr=0.05)
for step in range(6):
    x = torch.randn(16, 6).cuda()
    loss = F.mse_loss(net(x), x[:, :1] + 1)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("shift", net[0].shift.abs().sum().item())
