"""A multi-label margin loss over many tags is exposed to a race in CUDA's backward kernel.

rule: portability/known-kernel-defect
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv
TAGS = 80

torch.manual_seed(0)
model = nn.Linear(16, TAGS).cuda()
optimizer = torch.optim.Adam(model.parameters())
for step in range(3):
    tags = F.pad(torch.rand(32, TAGS).argsort()[:, :3], (0, TAGS - 3), value=-1)
    scores = model(torch.randn(32, 16, device="cuda"))
    if FIXED:
        loss = F.multilabel_margin_loss(scores.cpu(), tags)
    else:
        loss = F.multilabel_margin_loss(scores, tags.cuda())  # cause
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
