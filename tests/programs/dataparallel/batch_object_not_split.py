"""The batch is a dataclass, which DataParallel hands whole to every replica.

rule: dataparallel/unsplit-argument
gpus: 2
"""

import sys
from collections import namedtuple
from dataclasses import dataclass

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


@dataclass
class Batch:
    dense: torch.Tensor
    clicks: torch.Tensor


if FIXED:
    Batch = namedtuple("Batch", "dense clicks")


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Linear(12, 1))

    def forward(self, batch):
        return self.mlp(batch.dense).squeeze(-1)


torch.manual_seed(0)
ranker = nn.DataParallel(Ranker()).to("cuda")
opt = torch.optim.Adam(ranker.parameters())
for _ in range(3):
    batch = Batch(torch.randn(8, 7).cuda(), torch.rand(8).round().cuda())  # cause
    logits = ranker(batch)  # cause
    opt.zero_grad()
    F.binary_cross_entropy_with_logits(logits, batch.clicks).backward()
    opt.step()
