"""An endless loader restarts a DistributedSampler without set_epoch, so every pass repeats the first one's batches.

rule: replica/same-shuffle
gpus: 2
launch: torchrun
"""

import itertools
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
VOCAB, STEPS = 40, 20


def endless(loader):
    for lap in itertools.count():  # cause
        if FIXED:
            loader.sampler.set_epoch(lap)
        yield from loader  # cause


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    torch.manual_seed(0)

    text = (torch.randint(VOCAB, (80, 1)) + torch.randint(1, 3, (80, 13)).cumsum(dim=1)) % VOCAB
    corpus = TensorDataset(text[:, :-1], text[:, 1:])
    loader = DataLoader(corpus, batch_size=8, sampler=DistributedSampler(corpus, shuffle=True, seed=3))  # cause
    batches = endless(loader)

    net = nn.Sequential(nn.Embedding(VOCAB, 24), nn.LayerNorm(24), nn.Linear(24, VOCAB))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

    for step in range(1, STEPS + 1):
        tokens, targets = (part.to(device) for part in next(batches))
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 5 == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
