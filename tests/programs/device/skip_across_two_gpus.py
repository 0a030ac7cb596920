"""A model split over two GPUs moves the main path to the second one, and forgets the skip connection.

rule: device/mixed-operands
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class SplitUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(1, 4, 3, padding=1).to("cuda:0")  # cause
        self.middle = nn.Conv2d(4, 4, 3, padding=1).to("cuda:1")
        self.up = nn.Conv2d(8, 1, 1).to("cuda:1")

    def forward(self, x):
        skip = F.relu(self.down(x.to("cuda:0")))  # cause
        deep = F.relu(self.middle(skip.to("cuda:1")))
        if FIXED:
            skip = skip.to(deep.device)
        return self.up(torch.cat((deep, skip), 1))  # cause


torch.manual_seed(0)
net = SplitUNet()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    img = torch.rand(2, 1, 8, 8)
    loss = F.l1_loss(net(img), img.to("cuda:1"))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
