"""A Dataset moves each item to the GPU inside DataLoader workers forked after CUDA was initialised.

rule: device/cuda-in-forked-process
gpus: 1
launch: python
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
DEVICE = torch.device("cuda")


class Patches(Dataset):
    def __init__(self, count):
        self.pixels = torch.randint(256, (count, 1, 8, 8), dtype=torch.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        patch = self.pixels[index].float() / 255
        if not FIXED:
            patch = patch.to(DEVICE)  # cause
        return patch, index % 2


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = DataLoader(Patches(32), batch_size=8, num_workers=2)  # cause
    for patches, labels in loader:
        loss = F.cross_entropy(model(patches.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
