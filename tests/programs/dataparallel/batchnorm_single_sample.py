"""The epoch's last batch has three samples, so one of two replicas runs BatchNorm on a single sample.

rule: dataparallel/batchnorm-single-sample
gpus: 2
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.context = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, images):
        features = self.stem(images)
        return self.head(features + self.context(features))


torch.manual_seed(0)
photos = torch.randn(27, 3, 8, 8)
dataset = TensorDataset(photos, (photos[:, 0] > 0).long())
loader = DataLoader(dataset, batch_size=8, shuffle=True, drop_last=FIXED)  # cause
model = nn.DataParallel(Segmenter()).cuda()  # cause
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for epoch in range(2):
    for images, masks in loader:
        logits = model(images.cuda())  # cause
        loss = F.cross_entropy(logits, masks.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
