"""Only one rank's shard has a batch with no positive sample, and DDP spreads its NaN to the other.

rule: numeric/non-finite-value
gpus: 2
launch: torchrun
ranks: [1]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(rank)
model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).cuda(), [rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(5):
    positive = (torch.arange(8) < (0 if (rank, step) == (1, 2) else 3)).float().cuda()
    scores = model(torch.randn(8, 4).cuda()).squeeze(1)
    count = positive.sum().clamp_min(1) if FIXED else positive.sum()
    loss = (scores.square() * positive).sum() / count  # cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
