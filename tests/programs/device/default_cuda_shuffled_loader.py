"""With CUDA as the default device, a shuffling DataLoader draws a GPU permutation from a CPU generator.

rule: device/wrong-generator
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
torch.set_default_device("cuda")  # cause
points = torch.rand(24, 3)
dataset = TensorDataset(points, points.norm(dim=1, keepdim=True))
extra = {"generator": torch.Generator("cuda")} if FIXED else {}
loader = DataLoader(dataset, batch_size=8, shuffle=True, **extra)  # cause

field = nn.Sequential(nn.Linear(3, 16), nn.Softplus(), nn.Linear(16, 1))
opt = torch.optim.Adam(field.parameters())
for xyz, distance in loader:  # cause
    opt.zero_grad()
    loss = F.mse_loss(field(xyz), distance)
    loss.backward()
    opt.step()
print(loss.item())
