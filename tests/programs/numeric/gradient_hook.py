"""A hook normalises a gradient that is 0. Hooks are the script's own code, so the replay leaves them out.

rule: numeric/unexplained
gpus: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv

model = nn.Linear(4, 1).cuda()
model.weight.register_hook(lambda gradient: gradient / (gradient.norm() + FIXED * 1e-8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model(torch.zeros(2, 4).cuda()).sum().backward()  # cause
optimizer.step()
