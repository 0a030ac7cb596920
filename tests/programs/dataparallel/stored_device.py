"""The model remembers its device in the constructor and makes positions there in every replica.

rule: dataparallel/pinned-to-one-gpu
gpus: 3
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Encoder(nn.Module):
    def __init__(self, vocab, dim, device):
        super().__init__()
        self.device = device  # cause
        self.tok_embedding = nn.Embedding(vocab, dim)
        self.pos_embedding = nn.Embedding(20, dim)
        self.fc_out = nn.Linear(dim, vocab)

    def forward(self, src):
        batch_size, src_len = src.shape
        pos = torch.arange(0, src_len).unsqueeze(0).repeat(batch_size, 1)
        pos = pos.to(src.device if FIXED else self.device)  # cause
        return self.fc_out(self.tok_embedding(src) + self.pos_embedding(pos))


torch.manual_seed(0)
device = torch.device("cuda:0")
model = nn.DataParallel(Encoder(15, 8, device)).to(device)
opt = torch.optim.Adam(model.parameters())
for _ in range(3):
    src = torch.randint(15, (9, 7), device=device)
    opt.zero_grad()
    F.cross_entropy(model(src).mT, src).backward()
    opt.step()
