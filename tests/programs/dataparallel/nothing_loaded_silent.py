"""Bare weights are loaded into the wrapper with strict=False, so no key matches.

rule: dataparallel/checkpoint-keys
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


def backbone():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))


torch.manual_seed(0)
torch.save(backbone().state_dict(), "pretrained.pth")

net = nn.DataParallel(backbone()).cuda()
target = net.module if FIXED else net
target.load_state_dict(torch.load("pretrained.pth"), strict=False)  # cause
print("=> loaded pretrained weights")

opt = torch.optim.SGD(net.parameters(), lr=1e-3)
for _ in range(3):
    opt.zero_grad()
    F.cross_entropy(net(torch.rand(6, 1, 6, 6).cuda()), torch.randint(3, (6,)).cuda()).backward()
    opt.step()
