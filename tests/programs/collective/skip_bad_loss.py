"""Each rank decides from its own loss whether to skip a batch, so one rank makes one backward pass fewer than the
other.

rule: collective/mismatch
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
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
LOSS_CEILING = 100.0


def load_readings():
    generator = torch.Generator().manual_seed(3)
    inputs = torch.randn(256, 8, generator=generator)
    targets = inputs[:, :2].sum(dim=1, keepdim=True)
    targets[149] = 999.0
    return TensorDataset(inputs, targets)


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    torch.manual_seed(0)

    model = DDP(nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 1)).to(device), device_ids=[local_rank])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    readings = load_readings()
    loader = DataLoader(readings, batch_size=16, sampler=DistributedSampler(readings, shuffle=False))

    total = torch.zeros(1, device=device)
    for step, (inputs, targets) in enumerate(loader):
        optimizer.zero_grad()
        loss = F.mse_loss(model(inputs.to(device)), targets.to(device))
        checked = loss.detach().clone()
        if FIXED:
            dist.all_reduce(checked, op=dist.ReduceOp.MAX)
        if not torch.isfinite(checked) or checked > LOSS_CEILING:  # cause
            continue  # cause
        loss.backward()
        optimizer.step()
        total += loss.detach()

    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"summed loss over {step + 1} batches: {total.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
