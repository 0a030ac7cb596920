"""A discriminator lost its sigmoid, and its loss still expects probabilities.

rule: portability/device-side-assert
gpus: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 1)).cuda()
criterion = nn.BCEWithLogitsLoss() if FIXED else nn.BCELoss()
optimizer = torch.optim.Adam(critic.parameters())

for step in range(3):
    samples = torch.randn(32, 6, device="cuda") * 3
    loss = criterion(critic(samples), (samples[:, :1] > 0).float())  # cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
