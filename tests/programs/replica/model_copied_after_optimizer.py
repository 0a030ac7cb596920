"""In one process, the optimizer keeps the parameters of a model that has since been copied.

rule: replica/stale-optimizer
gpus: 1
"""

import copy
import sys

import torch
from torch import nn

model = nn.Linear(4, 2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # cause
if "--fixed" not in sys.argv:
    model = copy.deepcopy(model)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4, device="cuda")).square().mean().backward()
    optimizer.step()
