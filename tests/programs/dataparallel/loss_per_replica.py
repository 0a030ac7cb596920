"""The model returns its own loss, which comes back as one value for each GPU.

rule: dataparallel/vector-loss
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, imgs, boxes):
        pred = self.conv(imgs).mean((2, 3))
        return F.smooth_l1_loss(pred, boxes), pred  # cause


torch.manual_seed(0)
ACCUMULATE = 2
model = nn.DataParallel(Detector(), device_ids=[0, 1]).cuda()
opt = torch.optim.Adam(model.parameters())
for batch_i in range(4):
    loss, outputs = model(torch.rand(4, 3, 6, 6).cuda(), torch.rand(4, 4).cuda())  # cause
    if FIXED:
        loss = loss.mean()
    loss = loss / ACCUMULATE
    loss.backward()  # cause
    if batch_i % ACCUMULATE == 1:
        opt.step()
        opt.zero_grad()
