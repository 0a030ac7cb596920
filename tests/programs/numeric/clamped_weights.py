"""Zeroing the negative weights of a default initialisation makes every layer amplify, until training overflows.

rule: numeric/exploding-scale
gpus: 2
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


def make_net():
    widths = [3, 16, 32, 64, 128, 128, 128]
    layers = []
    for index, (c_in, c_out) in enumerate(zip(widths, widths[1:])):
        layers += [nn.Conv2d(c_in, c_out, 3, padding=1), nn.ELU()]
        if index in (0, 5):
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 8 * 8, 10))


def keep_non_negative(layer):
    if hasattr(layer, "weight"):
        weight = layer.weight.data
        weight[weight < 0] = 0  # cause


torch.manual_seed(0)
net = make_net()
if not FIXED:
    net.apply(keep_non_negative)  # cause
net = nn.DataParallel(net).to("cuda")
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

for step in range(8):
    images, labels = torch.randn(8, 3, 32, 32).to("cuda"), torch.randint(10, (8,)).to("cuda")
    optimizer.zero_grad()
    loss = F.cross_entropy(net(images), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4g}")
