"""forward returns a dict with a Python float in it.

rule: dataparallel/ungatherable-output
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 3))

    def forward(self, x, y):
        logits = self.layers(x)
        hits = (logits.argmax(1) == y).float()
        acc = hits if FIXED else hits.mean().item()  # cause
        return {"loss": F.cross_entropy(logits, y, reduction="none"), "acc": acc}  # cause


torch.manual_seed(0)
model = nn.DataParallel(Classifier().cuda())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    result = model(torch.randn(8, 6), torch.randint(3, (8,)))  # cause
    opt.zero_grad()
    result["loss"].mean().backward()
    opt.step()
    print(result["acc"])
