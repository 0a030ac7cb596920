"""Rank 0 alone prepares data for two seconds, logs and saves, and the ranks meet in barriers on different lines.

gpus: 2
launch: python
"""

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def preprocess(path):
    time.sleep(2)
    x = torch.randn(128, 10)
    torch.save((x, x[:, :3].argmax(dim=1)), path)


def load_dataset(path, rank):
    if rank != 0:
        dist.barrier()
    if not path.exists():
        preprocess(path)
    data = TensorDataset(*torch.load(path))
    if rank == 0:
        dist.barrier()
    return data


def worker(rank, world, folder):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=world)
    torch.manual_seed(rank)
    data = load_dataset(folder / "features.pt", rank)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)

    net = nn.Sequential(nn.Linear(10, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3)).to(device)
    if rank == 0:
        nn.init.orthogonal_(net[0].weight)
    model = DDP(net, device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.cross_entropy(model(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")
            torch.save(net.state_dict(), folder / f"epoch{epoch}.pt")
            dist.barrier()
        else:
            dist.barrier()
            net.load_state_dict(torch.load(folder / f"epoch{epoch}.pt", map_location=device))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_folder:
        mp.spawn(worker, args=(2, Path(run_folder)), nprocs=2)
