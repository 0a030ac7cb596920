"""Star ratings from 1 to 5 are used as the labels of five classes.

rule: portability/index-out-of-range
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
reviews, stars = torch.randn(40, 8), torch.arange(40) % 5 + 1
model = nn.Linear(8, 5).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for x, y in zip(reviews.split(10), stars.split(10)):
    labels = (y - 1 if FIXED else y).cuda()
    loss = F.cross_entropy(model(x.cuda()), labels)  # cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
