"""Each rank calls new_group only for the groups it belongs to, so the ranks disagree on which group is which.

rule: collective/group-creation
gpus: 2
launch: torchrun
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv


def build_groups(rank, world):
    layout = {
        "leaders": list(range(0, world, 2)),
        "data": list(range(world)),
    }
    groups = {}
    for name, members in layout.items():
        if FIXED or rank in members:  # cause
            groups[name] = dist.new_group(members)  # cause
    return groups


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    groups = build_groups(rank, world)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)).to(device)
    model = DDP(net, device_ids=[local_rank], process_group=groups["data"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(5 + rank)

    for _ in range(6):
        x = torch.randn(32, 8, generator=generator).to(device)
        loss = F.mse_loss(model(x), x[:, :1] - x[:, 1:2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    if rank % 2 == 0:
        worst = loss.detach().clone()
        dist.all_reduce(worst, op=dist.ReduceOp.MAX, group=groups["leaders"])
        print(f"worst loss among leaders {worst.item():.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
