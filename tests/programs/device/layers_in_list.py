"""Convolutions are kept in a Python list, so they are not submodules and stay on the CPU.

rule: device/unregistered-module
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class WaveClassifier(nn.Module):
    def __init__(self, widths=(1, 4, 8, 16), classes=3):
        super().__init__()
        self.stages = nn.ModuleList() if FIXED else []  # cause
        for fan_in, fan_out in zip(widths, widths[1:]):
            self.stages.append(nn.Conv1d(fan_in, fan_out, 5, stride=2))  # cause
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, wave):
        for stage in self.stages:
            wave = F.relu(stage(wave))
        return self.head(wave.mean(dim=-1))


def main():
    torch.manual_seed(0)
    waves, labels = torch.randn(32, 1, 128), torch.randint(3, (32,))
    model = WaveClassifier().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for wave, label in zip(waves.split(8), labels.split(8)):
        loss = F.cross_entropy(model(wave.cuda()), label.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
