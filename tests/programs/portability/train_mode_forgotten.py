"""Validation leaves an LSTM in eval mode, and the next epoch trains it so.

rule: portability/rnn-backward-in-eval
gpus: 1
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, history):
        return self.head(self.lstm(history)[0][:, -1])


@torch.no_grad()
def validate(model, series):
    model.eval()  # cause
    return F.mse_loss(model(series[:, :-1]), series[:, -1]).item()


torch.manual_seed(0)
model = Forecaster().cuda()
optimizer = torch.optim.Adam(model.parameters())
series = torch.randn(16, 7, 1).cumsum(1).cuda()
for epoch in range(3):
    if FIXED:
        model.train()
    loss = F.mse_loss(model(series[:12, :-1]), series[:12, -1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(validate(model, series[12:]))
