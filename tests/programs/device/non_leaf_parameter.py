"""Moving a Parameter after creating it yields a plain non-leaf tensor that no optimizer accepts.

rule: device/non-leaf-parameter
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class Smoother(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.frame = nn.Linear(8, 1)
        if FIXED:
            self.blend = nn.Parameter(torch.zeros(1, device=device))
        else:
            self.blend = nn.Parameter(torch.zeros(1)).to(device)  # cause

    def forward(self, clip):
        scores = self.frame(clip).squeeze(-1)
        level = scores[:, 0]
        for score in scores[:, 1:].unbind(dim=1):
            level = torch.lerp(level, score, self.blend.sigmoid())
        return level


torch.manual_seed(0)
device = torch.device("cuda")
model = Smoother(device).to(device)
groups = [{"params": model.frame.parameters()}, {"params": [model.blend], "lr": 0.1}]
optimizer = torch.optim.Adam(groups, lr=1e-2)

for step in range(5):
    clip = torch.randn(16, 6, 8, device=device)
    loss = F.mse_loss(model(clip), clip[:, -1, 0])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f} blend {model.blend.item():.3f}")
