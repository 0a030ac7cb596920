"""Task heads are kept in a plain dict, so they stay on the CPU.

rule: device/unregistered-module
gpus: 1
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv

TASKS = {"age": 1, "mood": 4}


class MultiTask(nn.Module):
    def __init__(self, tasks: dict[str, int]) -> None:
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(9, 16), nn.ReLU())
        self.heads = {  # cause
            name: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, size)) for name, size in tasks.items()
        }
        if FIXED:
            self.heads = nn.ModuleDict(self.heads)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        shared = self.trunk(x)
        return {name: head(shared) for name, head in self.heads.items()}


torch.manual_seed(0)
model = MultiTask(TASKS).to(device="cuda")
opt = torch.optim.AdamW(model.parameters())
for _ in range(3):
    loss = sum(out.square().mean() for out in model(torch.randn(5, 9, device="cuda")).values())
    loss.backward()
    opt.step()
    opt.zero_grad()
print(loss.item())
