"""A learned initial state is expanded over the batch.

rule: portability/rnn-strided-state
gpus: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.zeros(1, 1, 8))
        self.gru = nn.GRU(3, 8, batch_first=True)

    def forward(self, sequences):
        state = self.start.expand(-1, len(sequences), -1)
        if FIXED:
            state = state.contiguous()
        return self.gru(sequences, state)[1]  # cause


torch.manual_seed(0)
model = Reader().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    loss = model(torch.randn(4, 5, 3, device="cuda")).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
