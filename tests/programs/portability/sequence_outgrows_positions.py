"""A batch is longer than the table of positions.

rule: portability/index-out-of-range
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class Tagger(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.tokens = nn.Embedding(30, 8)
        self.positions = nn.Embedding(longest, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        where = self.positions(torch.arange(ids.size(1), device=ids.device))  # cause
        return self.head(self.tokens(ids) + where)


torch.manual_seed(0)
model = Tagger(32 if FIXED else 16).cuda()
optimizer = torch.optim.Adam(model.parameters())
for length in 12, 16, 20, 14:
    ids = torch.randint(30, (4, length), device="cuda")
    loss = F.cross_entropy(model(ids).transpose(1, 2), ids % 3)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
