"""A list of per-sample names reaches each replica whole, and zip pairs the second half of the batch with the first
names.

rule: dataparallel/unsplit-argument
gpus: 2
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv

GAIN = {"lab": 1.0, "field": 0.25, "phone": 4.0}


class Calibrated(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(5, 2)

    def forward(self, readings, sensors):
        if torch.is_tensor(sensors):
            return self.net(readings * sensors[:, None])
        return self.net(torch.stack([row * GAIN[name] for row, name in zip(readings, sensors)]))


torch.manual_seed(0)
model = nn.DataParallel(Calibrated()).cuda()
opt = torch.optim.SGD(model.parameters(), lr=0.02)
for _ in range(4):
    sensors = ["lab", "lab", "field", "phone", "field", "phone"]  # cause
    if FIXED:
        sensors = torch.tensor([GAIN[name] for name in sensors])
    out = model(torch.randn(6, 5).cuda(), sensors)  # cause
    opt.zero_grad()
    out.square().mean().backward()
    opt.step()
