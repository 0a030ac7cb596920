"""Validation losses are collected as CUDA tensors and then handed to NumPy.

rule: device/numpy-of-gpu-tensor
gpus: 1
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


def make_loader(count):
    inputs = torch.randn(count, 12)
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(dim=1)), batch_size=16)


@torch.no_grad()
def evaluate(model, loader, criterion):
    model.eval()
    history = []
    for inputs, labels in loader:
        loss = criterion(model(inputs.cuda()), labels.cuda())
        history.append(loss.item() if FIXED else loss)  # cause
    return np.mean(history)  # cause


torch.manual_seed(0)
train_loader, valid_loader = make_loader(64), make_loader(48)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 4)).cuda()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for epoch in range(2):
    model.train()
    for inputs, labels in train_loader:
        loss = criterion(model(inputs.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} validation {evaluate(model, valid_loader, criterion):.4f}")
