"""Input statistics are plain attributes placed on the first GPU, so they are not copied to the replicas.

rule: dataparallel/pinned-to-one-gpu
gpus: 2
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class ColourNet(nn.Module):
    def __init__(self, channel_means):
        super().__init__()
        centre = torch.tensor(channel_means).view(1, 3, 1, 1)
        if FIXED:
            self.register_buffer("centre", centre)
        else:
            self.centre = centre.cuda()  # cause
        self.conv = nn.Conv2d(3, 8, 3)
        self.head = nn.Linear(8, 4)

    def forward(self, images):
        features = F.relu(self.conv(images - self.centre))
        return self.head(features.mean(dim=(2, 3)))


torch.manual_seed(0)
model = ColourNet([0.5, 0.45, 0.4]).cuda()
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(4):
    images, labels = torch.rand(8, 3, 10, 10).cuda(), torch.randint(4, (8,)).cuda()
    loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
