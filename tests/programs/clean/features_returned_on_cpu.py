"""A frozen extractor deliberately gathers its GPU results in an uninitialised CPU tensor, and a probe trains on them.

gpus: 1
"""

import torch
import torch.nn.functional as F
from torch import nn


class FeatureExtractor(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.width = width
        self.backbone = nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    @torch.no_grad()
    def forward(self, images, chunk=20):
        features = torch.empty(len(images), self.width)
        for start in range(0, len(images), chunk):
            features[start : start + chunk] = self.backbone(images[start : start + chunk].cuda())
        return features


class Predictor(nn.Module):
    def __init__(self, probe):
        super().__init__()
        self.probe = probe

    def forward(self, features):
        return self.probe(features).softmax(dim=1).detach().cpu()


torch.manual_seed(0)
labels = torch.arange(90) % 3
images = torch.randn(90, 3, 10, 10) + F.one_hot(labels, 3)[:, :, None, None]

bank = FeatureExtractor().cuda().eval()(images)
distances = torch.cdist(bank, bank).fill_diagonal_(float("inf"))
print(f"nearest neighbour accuracy {(labels[distances.argmin(dim=1)] == labels).numpy().mean():.2f}")

probe = nn.Linear(bank.shape[1], 3).cuda()
optimizer = torch.optim.SGD(probe.parameters(), lr=0.5, momentum=0.9)
for _ in range(10):
    loss = F.cross_entropy(probe(bank.cuda()), labels.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

probabilities = Predictor(probe)(bank.cuda()).numpy()
print(f"probe loss {loss.item():.4f} accuracy {(probabilities.argmax(axis=1) == labels.numpy()).mean():.2f}")
