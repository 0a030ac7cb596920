"""A shape check on the CPU fills a mask cache, which the later move leaves behind.

rule: device/unmoved-attribute
gpus: 1
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


class Attention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.qkv = nn.Linear(dim, dim * 3)
        self._mask = None

    def forward(self, x):
        n = x.size(1)
        stale = self._mask is None or len(self._mask) != n
        if stale or (FIXED and self._mask.device != x.device):
            self._mask = torch.ones(n, n, dtype=torch.bool, device=x.device).triu(1)  # cause
        q, k, v = self.qkv(x).chunk(3, -1)
        return (q @ k.mT).masked_fill(self._mask, -1e4).softmax(-1) @ v


torch.manual_seed(0)
model = nn.Sequential(Attention(8), nn.Linear(8, 2))
with torch.no_grad():
    print("output shape", model(torch.zeros(1, 6, 8)).shape)
model = model.cuda()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    opt.zero_grad()
    model(torch.randn(4, 6, 8).cuda()).square().mean().backward()
    opt.step()
