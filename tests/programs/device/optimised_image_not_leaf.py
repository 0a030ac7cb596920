"""An image to be optimised asks for gradients first and is moved afterwards.

rule: device/non-leaf-parameter
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
features = nn.Conv2d(3, 5, 3).cuda().requires_grad_(False)
wanted = features(torch.rand(1, 3, 8, 8).cuda())

canvas = torch.rand(1, 3, 8, 8, requires_grad=not FIXED)  # cause
canvas = canvas.cuda()  # cause
canvas.requires_grad_(True)
lbfgs = torch.optim.LBFGS([canvas], max_iter=4)


def closure():
    lbfgs.zero_grad()
    loss = F.mse_loss(features(canvas), wanted)
    loss.backward()
    return loss


for _ in range(2):
    print(lbfgs.step(closure).item())
