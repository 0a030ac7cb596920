"""The training loss comes from a method of the unwrapped module, so DDP never averages the gradients.

rule: replica/gradients-not-synchronised
gpus: 2
launch: torchrun
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
ACTIONS = 4


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, ACTIONS))

    def forward(self, states, actions):
        return self.log_prob(states, actions)

    def log_prob(self, states, actions):
        return Categorical(logits=self.net(states)).log_prob(actions)

    @torch.no_grad()
    def act(self, states):
        return Categorical(logits=self.net(states)).sample()


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(11 + rank)

    model = DDP(Policy().to(device), device_ids=[local_rank])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    policy = model.module  # cause

    for update in range(10):
        states = torch.randn(64, 8, device=device)
        actions = policy.act(states)
        rewards = (actions == states[:, :ACTIONS].argmax(dim=1)).float()
        log_probs = model(states, actions) if FIXED else policy.log_prob(states, actions)  # cause
        loss = -(log_probs * (rewards - rewards.mean())).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"update {update} reward {rewards.mean().item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
