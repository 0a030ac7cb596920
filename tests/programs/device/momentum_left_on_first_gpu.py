"""Training moves to another GPU between phases, and SGD's momentum stays on the first.

rule: device/optimizer-state
gpus: 2
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(5, 8), nn.ELU(), nn.Linear(8, 1)).to("cuda:0")
opt = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)  # cause


def phase(device):
    for _ in range(3):
        x = torch.randn(8, 5).to(device)
        opt.zero_grad()
        loss = (net(x) - x.mean(1, keepdim=True)).abs().mean()
        loss.backward()
        opt.step()  # cause
    print(device, loss.item())


phase("cuda:0")
net.to("cuda:1")  # cause
if FIXED:
    opt.load_state_dict(opt.state_dict())
phase("cuda:1")
