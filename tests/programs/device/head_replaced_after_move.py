"""For fine-tuning, the last layer is replaced after the model was moved.

rule: device/unmoved-module
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


def pretrained():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 100))


torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
model_ft = pretrained().to(device)
for param in model_ft.parameters():
    param.requires_grad = False
model_ft[-1] = nn.Linear(model_ft[-1].in_features, 2)  # cause
if FIXED:
    model_ft = model_ft.to(device)

optimizer_ft = torch.optim.SGD(model_ft[-1].parameters(), lr=0.01, momentum=0.9)
for epoch in range(3):
    inputs, labels = torch.rand(4, 3, 8, 8).to(device), torch.tensor([0, 1, 1, 0]).to(device)
    optimizer_ft.zero_grad()
    loss = F.cross_entropy(model_ft(inputs), labels)
    loss.backward()
    optimizer_ft.step()
    print(f"Epoch {epoch} Loss: {loss.item():.4f}")
