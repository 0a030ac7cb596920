"""A layer rebinds its power-iteration vector in forward, so the update dies with each replica.

rule: dataparallel/lost-state
gpus: 2
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class SpectralLinear(nn.Module):
    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(fan_out, fan_in) / fan_in**0.5)
        self.register_buffer("left", F.normalize(torch.randn(fan_out), dim=0))

    def forward(self, x):
        with torch.no_grad():
            right = F.normalize(self.weight.t() @ self.left, dim=0)
            left = F.normalize(self.weight @ right, dim=0)
            if FIXED:
                self.left.copy_(left)
            else:
                self.left = left  # cause
        return F.linear(x, self.weight / (left @ self.weight @ right))


torch.manual_seed(0)
critic = nn.Sequential(SpectralLinear(6, 24), nn.LeakyReLU(0.2), nn.Linear(24, 1)).cuda()
initial = critic[0].left.clone()
model = nn.DataParallel(critic)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in range(6):
    real = torch.randn(8, 6, device="cuda") + 1
    fake = torch.randn(8, 6, device="cuda")
    real_score, fake_score = model(torch.cat([real, fake])).chunk(2)
    loss = F.relu(1 - real_score).mean() + F.relu(1 + fake_score).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")

print(f"drift {(critic[0].left - initial).norm().item():.4f}")
