"""Shards of different sizes give the ranks different numbers of batches, so one rank leaves the epoch while the other
still reduces gradients.

rule: collective/mismatch
gpus: 2
launch: python
"""

import itertools
import socket
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

FIXED = "--fixed" in sys.argv
SHARD_ROWS = [48, 48, 48, 48, 32]
BATCH = 16


class ShardStream(IterableDataset):
    def __init__(self, rank, world):
        self.shards = list(enumerate(SHARD_ROWS))[rank::world]  # cause

    def __iter__(self):
        for index, rows in self.shards:
            features = torch.randn(rows, 12, generator=torch.Generator().manual_seed(index))
            yield from zip(features, features[:, :3].argmax(dim=1))


def worker(rank, world, port):
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 3)).to(device)
    model = DistributedDataParallel(net, device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    stream = ShardStream(rank, world)
    loader = DataLoader(stream, batch_size=BATCH)

    if FIXED:
        steps = torch.tensor(sum(rows for _, rows in stream.shards) // BATCH, device=device)
        dist.all_reduce(steps, op=dist.ReduceOp.MIN)
        loader = itertools.islice(loader, int(steps))

    for features, labels in loader:  # cause
        loss = F.cross_entropy(model(features.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    dist.barrier()
    if rank == 0:
        print(f"last loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = probe.getsockname()[1]
    mp.spawn(worker, args=(2, free_port), nprocs=2)
