"""A position table is kept as a plain attribute, so moving the model leaves it on the CPU.

rule: device/unmoved-attribute
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


def sinusoids(length, width):
    angles = torch.arange(length)[:, None] * torch.logspace(0, -3, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Tagger(nn.Module):
    def __init__(self, vocab=50, width=16, tags=5):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        if FIXED:
            self.register_buffer("positions", sinusoids(64, width))
        else:
            self.positions = sinusoids(64, width)  # cause
        self.head = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, tags))

    def forward(self, tokens):
        offsets = self.positions[: tokens.size(1)].unsqueeze(0)
        return self.head(self.embed(tokens) + offsets)


torch.manual_seed(0)
device = torch.device("cuda")
model = Tagger().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(5):
    tokens = torch.randint(50, (8, 12)).to(device)
    loss = F.cross_entropy(model(tokens).transpose(1, 2), tokens % 5)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
