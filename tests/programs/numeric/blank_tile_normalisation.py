"""A Dataset stretches each tile to the range 0 to 1 in NumPy, and one tile is all black.

rule: numeric/bad-input
gpus: 1
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Tiles(Dataset):
    def __init__(self, count):
        rng = np.random.default_rng(0)
        self.cloudy = rng.integers(2, size=count)
        self.pixels = rng.integers(0, 2000, size=(count, 1, 12, 12)).astype(np.uint16)
        self.pixels[self.cloudy == 1, :, 3:9, 3:9] += 2000
        self.pixels[37] = 0

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        tile = self.pixels[index].astype(np.float32)
        spread = np.ptp(tile)
        if FIXED:
            spread = max(spread, np.float32(1))
        tile = (tile - tile.min()) / spread  # cause
        return torch.from_numpy(tile), self.cloudy[index]  # cause


def main():
    torch.manual_seed(0)
    device = torch.device("cuda")
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    criterion = nn.CrossEntropyLoss()
    loader = DataLoader(Tiles(64), batch_size=8, num_workers=1)
    for tiles, cloudy in loader:  # cause
        optimizer.zero_grad()
        loss = criterion(model(tiles.to(device)), cloudy.to(device))
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
