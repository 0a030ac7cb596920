"""Tensor.to() is called as if it worked in place, so the sampled timesteps stay on the CPU.

rule: device/dropped-move
gpus: 1
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
LEVELS = 20


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Embedding(LEVELS, 32)
        self.encode = nn.Linear(6, 32)
        self.decode = nn.Linear(32, 6)

    def forward(self, noisy, level):
        return self.decode(F.silu(self.encode(noisy) + self.level(level)))


def draw_levels(rng, count):
    return torch.from_numpy(rng.integers(LEVELS, size=count))


torch.manual_seed(0)
rng = np.random.default_rng(0)
model = Denoiser().to("cuda")
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
keep = torch.linspace(0.99, 0.05, LEVELS, device="cuda")

for step in range(5):
    sample = torch.randn(16, 6).to("cuda")
    level = draw_levels(rng, len(sample))
    if FIXED:
        level = level.to(sample.device)
    else:
        level.to(sample.device)  # cause
    noise = torch.randn_like(sample)
    share = keep[level].unsqueeze(1)
    noisy = share.sqrt() * sample + (1 - share).sqrt() * noise
    loss = F.mse_loss(model(noisy, level), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
