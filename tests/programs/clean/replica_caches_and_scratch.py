"""Replicas keep a lazily built table, a per-device cache and scratch attributes, none of which needs to outlive the
call.

gpus: 2
"""

import torch
import torch.nn as nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(6, 6)
        self.table = None
        self.masks = {}

    def restore(self, flat):
        return flat.view(self.batch, self.length, -1)

    def forward(self, x):
        self.batch, self.length = x.shape[:2]
        if self.table is None or self.table.device != x.device:
            self.table = torch.arange(6, device=x.device).cos()
        if x.device not in self.masks:
            self.masks[x.device] = torch.ones(4, 4, device=x.device).tril() / 4
        self.hidden = self.proj(x.flatten(0, 1) + self.table)
        return self.masks[x.device] @ self.restore(self.hidden)


torch.manual_seed(0)
model = nn.DataParallel(Block()).cuda()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for size in (8, 8, 5, 8):
    x = torch.randn(size, 4, 6).cuda()
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
assert sorted(d.index for d in model.module.masks) == [0, 1]
with torch.no_grad():
    torch.testing.assert_close(model(x), model.module(x), atol=1e-4, rtol=1e-4)
