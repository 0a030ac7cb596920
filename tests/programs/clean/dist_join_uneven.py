"""The ranks have different numbers of batches, and Join stands in for the one that finishes first.

gpus: 2
launch: torchrun
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

SHARD_ROWS = [64, 112]


def load_shard(index):
    x = torch.randn(SHARD_ROWS[index], 9, generator=torch.Generator().manual_seed(index))
    return TensorDataset(x, x[:, :3].argmax(dim=1))


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.manual_seed(0)

    net = nn.Sequential(nn.Linear(9, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 3))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(load_shard(rank), batch_size=16, shuffle=True)

    for epoch in range(3):
        totals = torch.zeros(2, device=device)
        with Join([model]):
            for x, y in loader:
                loss = F.cross_entropy(model(x.to(device)), y.to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                totals[0] += loss.detach()
                totals[1] += 1
        dist.all_reduce(totals)
        if rank == 0:
            print(f"epoch {epoch}: mean loss {(totals[0] / totals[1]).item():.4f} over {int(totals[1])} batches")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
