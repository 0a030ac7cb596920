"""One model spans the CPU and two GPUs, with one optimizer, gradient clipping and a loss on the CPU.

gpus: 2
"""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)
        self.first = nn.Linear(8, 8).cuda(0)
        self.second = nn.Linear(8, 8).cuda(1)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        h = self.first(self.table(ids).cuda(0)).relu()
        h = h.cuda(1)
        h = h + self.second(h)
        return self.head(h.cpu())


torch.manual_seed(0)
model = Spread()
opt = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
for _ in range(4):
    ids = torch.randint(50, (12,))
    opt.zero_grad(set_to_none=False)
    F.cross_entropy(model(ids), ids % 3).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
for p in model.parameters():
    assert p.grad.device == p.device == opt.state[p]["exp_avg"].device
assert {str(p.device) for p in model.parameters()} == {"cpu", "cuda:0", "cuda:1"}
