"""device_ids begins with GPU 1, and the model is moved to GPU 0.

rule: dataparallel/module-off-first-gpu
gpus: 3
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv

gpu_ids = [1, 2]
torch.manual_seed(0)
device = torch.device("cuda", gpu_ids[0]) if FIXED else torch.device("cuda")  # cause
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = nn.DataParallel(model, device_ids=gpu_ids)  # cause
model.to(device)  # cause
opt = torch.optim.Adam(model.parameters())
for _ in range(3):
    x = torch.randn(6, 4).to(device)
    y = model(x)
    opt.zero_grad()
    F.mse_loss(y, x[:, :1]).backward()
    opt.step()
