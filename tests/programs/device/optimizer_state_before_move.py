"""Adam's state is restored while the model is still on the CPU, and the later move leaves it behind.

rule: device/optimizer-state
gpus: 1
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


def build():
    return nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 1))


def train(model, optimizer, steps):
    for _ in range(steps):
        inputs = torch.randn(16, 10, device="cuda")
        loss = F.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.4f}")


def first_run(path):
    model = build().to("cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    train(model, optimizer, 4)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def second_run(path):
    saved = torch.load(path, map_location="cpu")
    model = build()
    model.load_state_dict(saved["model"])
    if FIXED:
        model.to("cuda")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    optimizer.load_state_dict(saved["optimizer"])  # cause
    model.to("cuda")  # cause
    train(model, optimizer, 4)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        first_run(Path(folder) / "last.pt")
        second_run(Path(folder) / "last.pt")
