"""The optimizer was changed to SGD while the learning rate of 1.0 stayed, so the weights grow until they overflow.

rule: numeric/exploding-scale
gpus: 1
"""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.02 if FIXED else 1.0)  # cause
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=32)
args, _ = parser.parse_known_args()

torch.manual_seed(0)
device = torch.device("cuda:0")
readings = torch.randn(256, 12)
demand = readings @ torch.randn(12, 1) / 3 + readings[:, :1].abs()
batches = list(zip(readings.split(args.batch_size), demand.split(args.batch_size)))

model = nn.Sequential(
    nn.Linear(12, 48),
    nn.LeakyReLU(),
    nn.Linear(48, 48),
    nn.LeakyReLU(),
    nn.Linear(48, 1),
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)  # cause
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)

for epoch in range(args.epochs):
    history = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        history.append(f"{loss.item():.3g}")
    scheduler.step()
    print(f"epoch {epoch}:", *history)
