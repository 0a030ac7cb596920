"""The constructor picks a variant by storing a bound method, which keeps pointing at the original module.

rule: dataparallel/bound-to-original
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Fusion(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.gate = nn.Conv1d(4, 4, 1)
        if not FIXED:
            self.fuse = self._gated if mode == "gated" else self._plain  # cause

    def _gated(self, x):
        return x * self.gate(x).sigmoid()

    def _plain(self, x):
        return x + self.gate(x)

    def forward(self, x):
        fuse = getattr(self, "_" + self.mode) if FIXED else self.fuse
        return fuse(x)


torch.manual_seed(0)
net = nn.Sequential(nn.Conv1d(1, 4, 3), Fusion("gated"), nn.Flatten(), nn.Linear(32, 2))
net = nn.DataParallel(net, list(range(torch.cuda.device_count()))).cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    opt.zero_grad()
    F.cross_entropy(net(torch.randn(6, 1, 10)), torch.randint(2, (6,)).cuda()).backward()
    opt.step()
