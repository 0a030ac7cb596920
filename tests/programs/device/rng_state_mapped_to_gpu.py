"""map_location sends a checkpoint's RNG state to the GPU along with the weights.

rule: device/must-be-on-cpu
gpus: 1
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


def save(model, path):
    torch.save({"weights": model.state_dict(), "rng": torch.get_rng_state(), "epoch": 3}, path)


def resume(model, path, device):
    ckpt = torch.load(path, map_location="cpu" if FIXED else device)  # cause
    model.load_state_dict(ckpt["weights"])
    torch.set_rng_state(ckpt["rng"])  # cause
    return ckpt["epoch"]


torch.manual_seed(0)
device = torch.device("cuda")
model = nn.Linear(4, 2).to(device)
save(model, "state.pt")
print("resumed at epoch", resume(model, "state.pt", device))
print(model(torch.randn(3, 4).to(device)).shape)
