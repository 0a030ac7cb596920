"""Sequence lengths are counted from GPU tokens and handed to pack_padded_sequence.

rule: device/must-be-on-cpu
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

FIXED = "--fixed" in sys.argv

PAD = 0


class Sentiment(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8, padding_idx=PAD)
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=True)
        self.fc = nn.Linear(16, 1)

    def forward(self, text):
        lengths = text.ne(PAD).sum(dim=1)  # cause
        if FIXED:
            lengths = lengths.cpu()
        packed = pack_padded_sequence(  # cause
            self.embedding(text), lengths, batch_first=True, enforce_sorted=False
        )
        _, hidden = self.rnn(packed)
        return self.fc(torch.cat(tuple(hidden), dim=1)).squeeze(1)


torch.manual_seed(0)
text = torch.randint(1, 30, (6, 9)) * (torch.arange(9) < torch.randint(2, 10, (6, 1)))
text = text.cuda()
model = Sentiment().cuda()
opt = torch.optim.Adam(model.parameters())
for _ in range(3):
    opt.zero_grad()
    F.binary_cross_entropy_with_logits(model(text), (text[:, 0] > 15).float()).backward()
    opt.step()
