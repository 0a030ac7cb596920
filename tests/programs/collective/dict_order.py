"""Per-task results are reduced in dict insertion order, which follows each rank's own samples, so the ranks pair
different tasks.

rule: collective/unequal-arguments
gpus: 2
launch: python
"""

import socket
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

FIXED = "--fixed" in sys.argv
CLASSES = {"topic": 5, "sentiment": 3, "spam": 2}
SCHEDULE = ["topic", "spam", "sentiment", "topic", "spam", "sentiment"] * 2


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.ReLU())
        self.heads = nn.ModuleDict({task: nn.Linear(32, count) for task, count in CLASSES.items()})

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


@torch.no_grad()
def score(model, rank, world, device):
    tables = {}
    for index in range(rank, len(SCHEDULE), world):
        task = SCHEDULE[index]
        count = CLASSES[task]
        x = torch.randn(20, 16, generator=torch.Generator().manual_seed(index)).to(device)
        cells = x[:, :count].argmax(dim=1) * count + model(x, task).argmax(dim=1)
        table = tables.setdefault(task, torch.zeros(count, count, dtype=torch.long, device=device))  # cause
        table += torch.bincount(cells, minlength=count * count).view(count, count)
    return tables


def merge(tables):
    if FIXED:
        tables = dict(sorted(tables.items()))
    for table in tables.values():  # cause
        dist.all_reduce(table)  # cause
    return tables


def run(rank, world, address):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=address, rank=rank, world_size=world)
    torch.manual_seed(0)
    model = MultiTask().to(device).eval()
    tables = merge(score(model, rank, world, device))
    if rank == 0:
        for task, table in tables.items():
            print(f"{task}: {table.diagonal().sum().item()} of {table.sum().item()} correct")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    mp.spawn(run, args=(2, f"tcp://127.0.0.1:{port}"), nprocs=2)
