"""A decoder writes each step's scores into a CPU tensor, and the loss happens to be computed there too.

rule: device/output-left-gpu
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Forecaster(nn.Module):
    def __init__(self, horizon=5):
        super().__init__()
        self.horizon = horizon
        self.cell = nn.GRUCell(3, 12)
        self.proj = nn.Linear(12, 3)

    def forward(self, last):
        outputs = torch.zeros(self.horizon, len(last), 3, device=last.device if FIXED else None)  # cause
        h = None
        for t in range(self.horizon):
            h = self.cell(last, h)
            last = self.proj(h)
            outputs[t] = last
        return outputs.transpose(0, 1)


torch.manual_seed(0)
model = Forecaster().cuda()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for epoch in range(4):
    series = torch.randn(6, 6, 3).cumsum(1)
    pred = model(series[:, 0].cuda())
    loss = F.smooth_l1_loss(pred, series[:, 1:].to(pred.device))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(epoch, loss.item())
