"""A recurrent critic is trained with a gradient penalty.

rule: portability/rnn-double-backward
gpus: 1
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 8, batch_first=True)
        self.score = nn.Linear(8, 1)

    def forward(self, sequences):
        _, last = self.gru(sequences)  # cause
        return self.score(last[0])


torch.manual_seed(0)
critic = Critic().cuda()
optimizer = torch.optim.Adam(critic.parameters())
for step in range(2):
    real, fake = torch.randn(2, 4, 5, 3, device="cuda")
    mixed = torch.lerp(real, fake, 0.3).requires_grad_()
    with torch.backends.cudnn.flags(enabled=not FIXED):
        scores = critic(mixed)
    (slope,) = torch.autograd.grad(scores.sum(), mixed, create_graph=True)
    loss = critic(fake).mean() - critic(real).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
