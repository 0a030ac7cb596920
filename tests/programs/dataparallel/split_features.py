"""One unbatched state goes into DataParallel, which hands each of four GPUs a quarter of its features.

rule: dataparallel/wrong-dimension
gpus: 4
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "--fixed" in sys.argv


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(288, 256)
        self.norm = nn.BatchNorm1d(256)
        self.last = nn.Linear(256, 4)

    def forward(self, state):
        hidden = F.relu(self.first(state))
        if state.dim() > 1:
            hidden = self.norm(hidden)
        return self.last(hidden)


def validate(actor, states, targets):
    actor.eval()
    error = 0.0
    with torch.no_grad():
        for state, target in zip(states, targets):
            if FIXED:
                state = state.unsqueeze(0)
            forecast = actor(state)  # cause
            error += (forecast - target).abs().mean().item()
    return error / len(states)


torch.manual_seed(0)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
actor = nn.DataParallel(Actor()).to(device)
optimizer = torch.optim.Adam(actor.parameters(), lr=1e-3)
states, targets = torch.randn(32, 288).to(device), torch.randn(32, 4).to(device)

for _ in range(3):
    optimizer.zero_grad()
    F.mse_loss(actor(states), targets).backward()
    optimizer.step()
print(f"mean absolute error {validate(actor, states[:5], targets[:5]):.4f}")
