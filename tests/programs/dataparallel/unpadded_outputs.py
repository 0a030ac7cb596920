"""Each replica pads its output to its own longest sequence, so the outputs cannot be joined.

rule: dataparallel/ungatherable-output
gpus: 2
"""

import sys

import torch
import torch.nn as nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

FIXED = "--fixed" in sys.argv


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 8, batch_first=True)

    def forward(self, feats, lens):
        self.rnn.flatten_parameters()
        full = feats.size(1) if FIXED else None
        out, _ = self.rnn(pack_padded_sequence(feats, lens.cpu(), batch_first=True))
        out, _ = pad_packed_sequence(out, batch_first=True, total_length=full)  # cause
        return out  # cause


torch.manual_seed(0)
listener = nn.DataParallel(Listener()).cuda()
opt = torch.optim.Adam(listener.parameters())
lens = torch.tensor([9, 8, 7, 5, 4, 2])
for _ in range(3):
    encoded = listener(torch.randn(6, 9, 4).cuda(), lens)  # cause
    opt.zero_grad()
    encoded.square().mean().backward()
    opt.step()
