"""ReduceLROnPlateau is fed each rank's own loss, so the ranks lower the learning rate at different times.

rule: replica/learning-rates-differ
gpus: 2
launch: torchrun
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv


def measurements(rows):
    x = torch.randn(rows, 6)
    return TensorDataset(x, x @ torch.linspace(-1, 1, 6).unsqueeze(1) + 0.5 * torch.randn(rows, 1))


def run_epoch(model, loader, optimizer, device):
    total = torch.zeros((), device=device)
    for x, y in loader:
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total / len(loader)


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    torch.manual_seed(0)

    data = measurements(128)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)
    model = DistributedDataParallel(nn.Linear(6, 1).to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    for epoch in range(12):
        sampler.set_epoch(epoch)
        epoch_loss = run_epoch(model, loader, optimizer, device)
        mean_loss = epoch_loss.clone()
        dist.all_reduce(mean_loss)
        mean_loss /= dist.get_world_size()
        scheduler.step((mean_loss if FIXED else epoch_loss).item())  # cause
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {mean_loss.item():.4f} lr {optimizer.param_groups[0]['lr']:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
