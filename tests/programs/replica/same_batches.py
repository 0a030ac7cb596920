"""A hand-written batch sampler knows nothing of ranks, so every GPU trains on the same batches.

rule: replica/same-samples
gpus: 2
launch: python
"""

import os
import random
import socket
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Sampler

FIXED = "--fixed" in sys.argv


class LengthBuckets(Sampler):
    def __init__(self, clips, size, shard=0, shards=1):
        order = sorted(range(len(clips)), key=lambda index: len(clips[index][0]))
        self.buckets = [order[start : start + size] for start in range(0, len(order), size)]
        self.shard, self.shards, self.epoch = shard, shards, 0

    def __len__(self):
        return len(self.buckets) // self.shards

    def __iter__(self):
        shuffled = random.Random(self.epoch).sample(self.buckets, len(self.buckets))
        return iter(shuffled[self.shard :: self.shards])


def collate(items):
    frames, labels = zip(*items)
    return pad_sequence(frames, batch_first=True).transpose(1, 2), torch.tensor(labels)


def train(rank, world):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=world)
    torch.manual_seed(0)
    clips = [(torch.randn(10 + index % 17, 8) + index % 3, index % 3) for index in range(96)]
    sampler = LengthBuckets(clips, 12, rank, world) if FIXED else LengthBuckets(clips, 12)  # cause
    loader = DataLoader(clips, batch_sampler=sampler, collate_fn=collate)  # cause

    net = nn.Sequential(nn.Conv1d(8, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(16, 3))
    model = DDP(net.cuda(), device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for epoch in range(3):
        sampler.epoch = epoch
        for frames, labels in loader:  # cause
            loss = F.cross_entropy(model(frames.cuda()), labels.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    mp.spawn(train, args=(2,), nprocs=2)
