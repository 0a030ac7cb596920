"""Adagrad makes its accumulators in its constructor, before the model is moved.

rule: device/optimizer-state
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Factorisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(20, 4), nn.Embedding(30, 4)

    def forward(self, u, i):
        return (self.users(u) * self.items(i)).sum(1)


def fit(model, optimizer, device):
    model.to(device)  # cause
    for _ in range(4):
        u, i = torch.randint(20, (2, 16), device=device)
        loss = F.mse_loss(model(u, i), (u + i).float() % 5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.item())


torch.manual_seed(0)
model = Factorisation()
if FIXED:
    model.cuda()
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)  # cause
fit(model, optimizer, "cuda")
