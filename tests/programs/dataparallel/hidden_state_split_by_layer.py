"""A GRU's hidden state has its layers first, so it is split by layer and not by sample.

rule: dataparallel/wrong-dimension
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 10, num_layers=2, batch_first=True)
        self.out = nn.Linear(10, 3)

    def forward(self, x, h0):
        self.gru.flatten_parameters()
        if FIXED:
            h0 = h0.transpose(0, 1).contiguous()
        y, _ = self.gru(x, h0)
        return self.out(y[:, -1])


torch.manual_seed(0)
model = nn.DataParallel(Reader().cuda())
opt = torch.optim.Adam(model.parameters())
for _ in range(3):
    x = torch.randn(8, 5, 6).cuda()
    h0 = torch.zeros(2, 8, 10).cuda()
    if FIXED:
        h0 = h0.transpose(0, 1)
    scores = model(x, h0)  # cause
    opt.zero_grad()
    F.cross_entropy(scores, torch.randint(3, (8,)).cuda()).backward()
    opt.step()
