"""Start-up probes rely on the type and text of CUDA's refusals, and each falls back.

gpus: 2
"""

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

taken = []
x = torch.randn(6, 3, device="cuda")

try:
    torch.cuda.get_device_properties(4)
except AssertionError:
    taken.append("properties")

try:
    noise = torch.randn(6, 3, device="cuda", generator=torch.Generator())
except RuntimeError as error:
    assert "generator" in str(error)
    noise = torch.randn(6, 3, generator=torch.Generator()).cuda()
    taken.append("generator")

try:
    x = x.pin_memory()
except RuntimeError as error:
    assert "pin" in str(error)
    taken.append("pin")

try:
    x + noise.cuda(1)
except RuntimeError as error:
    assert "same device" in str(error)
    taken.append("peer")

try:
    np.asarray(x)
except TypeError as error:
    assert "Tensor.cpu()" in str(error)
    taken.append("numpy")

assert taken == ["properties", "generator", "pin", "peer", "numpy"], taken
model = nn.Linear(3, 3).cuda()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    opt.zero_grad()
    F.mse_loss(model(x + noise), x).backward()
    opt.step()
