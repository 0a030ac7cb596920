"""forward leaves a penalty in an attribute, and the training loop reads it from the original module.

rule: dataparallel/lost-state
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class SparseCoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 16), nn.Linear(16, 8)
        self.penalty = 0.0

    def forward(self, x):
        code = self.encode(x).relu()
        if FIXED:
            return self.decode(code), code.mean(1)
        self.penalty = code.mean()  # cause
        return self.decode(code)


torch.manual_seed(0)
model = nn.DataParallel(SparseCoder().cuda())
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(5):
    x = torch.randn(10, 8).cuda()
    if FIXED:
        recon, penalty = model(x)
        penalty = penalty.mean()
    else:
        recon = model(x)
        penalty = model.module.penalty
    loss = F.mse_loss(recon, x) + 0.1 * penalty
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
