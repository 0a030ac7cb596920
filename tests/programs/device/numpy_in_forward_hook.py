"""A forward hook records activations with .detach().numpy().

rule: device/numpy-of-gpu-tensor
gpus: 1
"""

import sys

import numpy as np
import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv

activations = {}


def recorder(name):
    def hook(module, inputs, output):
        kept = output.detach()
        if FIXED:
            kept = kept.cpu()
        activations[name] = kept.numpy()  # cause

    return hook


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 1)).cuda()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
data = torch.randn(20, 4).cuda()
for _ in range(3):
    opt.zero_grad()
    model(data).square().mean().backward()
    opt.step()

model[1].register_forward_hook(recorder("relu"))
with torch.inference_mode():
    model(data)
print("dead units", int(np.all(activations["relu"] == 0, axis=0).sum()))
