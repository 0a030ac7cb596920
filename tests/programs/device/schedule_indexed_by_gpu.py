"""A noise schedule, derived in several steps from a CPU tensor, is indexed with GPU timesteps.

rule: device/mixed-operands
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Schedule:
    def __init__(self, steps, device=None):
        betas = torch.linspace(1e-3, 0.2, steps, device=device)  # cause
        alphas = 1.0 - betas
        products = torch.cumprod(alphas, dim=0)
        self.signal = products.sqrt()
        self.noise = (1.0 - products).sqrt()

    def corrupt(self, x, t, eps):
        a = self.signal[t].to(x.device)
        b = self.noise[t].to(x.device)
        return a[:, None] * x + b[:, None] * eps


torch.manual_seed(0)
schedule = Schedule(30, "cuda" if FIXED else None)
net = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 2)).cuda()
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    x, eps = torch.randn(2, 16, 2, device="cuda")
    t = torch.randint(30, (16,), device="cuda")
    loss = F.mse_loss(net(schedule.corrupt(x, t, eps)), eps)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
