"""Under DataParallel, the last replica's share of a batch is all padding.

rule: numeric/non-finite-value
gpus: 2
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class MeanPooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.1))
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        real = (tokens > 0)[..., None]
        lengths = real.sum(1).clamp_min(1) if FIXED else real.sum(1)
        pooled = (self.embed(tokens) * real).sum(1) / lengths  # cause
        return self.head(pooled)


torch.manual_seed(0)
model = nn.DataParallel(MeanPooled()).cuda()
optimizer = torch.optim.Adam(model.parameters())
for step in range(4):
    tokens = torch.randint(1, 20, (4, 5))
    tokens[3] *= step != 2
    loss = F.cross_entropy(model(tokens.cuda()), torch.randint(2, (4,)).cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
