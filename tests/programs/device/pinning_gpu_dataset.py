"""The whole data set is put on the GPU, and the loader still asks for pinned batches.

rule: device/must-be-on-cpu
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
X = torch.randn(32, 5).cuda()  # cause
y = X.sum(1, keepdim=True)
train_dl = DataLoader(TensorDataset(X, y), batch_size=8, pin_memory=not FIXED)  # cause
model = nn.Linear(5, 1).cuda()
opt = torch.optim.SGD(model.parameters(), 0.05)
for xb, yb in train_dl:  # cause
    loss = F.mse_loss(model(xb), yb)
    loss.backward()
    opt.step()
    opt.zero_grad()
print(loss.item())
