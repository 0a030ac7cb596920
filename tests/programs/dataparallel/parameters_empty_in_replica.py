"""A property asks the first parameter for the dtype, and a replica has no parameters.

rule: dataparallel/no-parameters-in-replica
gpus: 2
"""

import sys

import torch
import torch.nn as nn

FIXED = "--fixed" in sys.argv


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(6, 3)

    @property
    def dtype(self):
        if FIXED:
            return self.dense.weight.dtype
        return next(self.parameters()).dtype  # cause

    def forward(self, hidden, attention_mask):
        mask = attention_mask.to(dtype=self.dtype).unsqueeze(-1)
        return self.dense((hidden * mask).sum(1) / mask.sum(1))


torch.manual_seed(0)
model = nn.DataParallel(Pooler()).cuda()
opt = torch.optim.AdamW(model.parameters())
for _ in range(3):
    inputs = {"hidden": torch.randn(4, 5, 6), "attention_mask": torch.ones(4, 5, dtype=torch.long)}
    model(**inputs).square().mean().backward()
    opt.step()
    model.zero_grad()
