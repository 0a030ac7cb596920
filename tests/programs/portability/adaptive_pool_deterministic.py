"""A reproducible run pools to a fixed grid, whose CUDA gradient adds with atomics.

rule: portability/nondeterministic-kernel
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)
        self.pool = nn.AvgPool2d(4) if FIXED else nn.AdaptiveAvgPool2d(2)
        self.head = nn.Linear(16, 3)

    def forward(self, images):
        features = self.pool(self.conv(images).relu())  # cause
        return self.head(features.flatten(1))


torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
try:
    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        loss = F.cross_entropy(model(torch.randn(6, 1, 8, 8, device="cuda")), torch.arange(6, device="cuda") % 3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
finally:
    torch.use_deterministic_algorithms(False)
