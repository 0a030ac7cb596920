"""A helper calls .cuda() on each value of a batch and keeps none of the results.

rule: device/dropped-move
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv


class Trainer:
    def __init__(self):
        self.bag = nn.Sequential(nn.Embedding(40, 8), nn.Flatten(), nn.Linear(40, 2)).cuda()
        self.opt = torch.optim.Adam(self.bag.parameters())

    def to_gpu(self, batch):
        for key, value in batch.items():
            if FIXED:
                batch[key] = value.cuda(non_blocking=True)
            else:
                value.cuda(non_blocking=True)  # cause
        return batch

    def fit(self, loader):
        for batch in map(self.to_gpu, loader):
            ids = batch["input_ids"][:, :5].clamp(max=39)
            loss = F.cross_entropy(self.bag(ids), batch["label"])
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()
        return loss.item()


torch.manual_seed(0)
rows = [{"input_ids": torch.randint(50, (7,)), "label": i % 2} for i in range(12)]
print(Trainer().fit(DataLoader(rows, batch_size=4)))
