"""Sequence-first input is split along time, so the second half of each sequence loses its context.

rule: dataparallel/wrong-dimension
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(25, 8)
        self.lstm = nn.LSTM(8, 12)
        self.tags = nn.Linear(12, 4)

    def forward(self, words):
        self.lstm.flatten_parameters()
        states, _ = self.lstm(self.emb(words))
        return self.tags(states)


torch.manual_seed(0)
SEQ, BATCH = 10, 6
tagger = nn.DataParallel(Tagger(), dim=1 if FIXED else 0).cuda()  # cause
opt = torch.optim.Adam(tagger.parameters(), lr=0.01)
for step in range(4):
    words = torch.randint(25, (SEQ, BATCH)).cuda()
    scores = tagger(words)  # cause
    loss = F.cross_entropy(scores.flatten(0, 1), (words.cumsum(0) % 4).flatten())
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
