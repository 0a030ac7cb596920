"""The ranks cut their batches into different numbers of micro-batches, and only the last of each leaves no_sync.

gpus: 2
launch: torchrun
"""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

MICRO_BATCH = [8, 12]


def accumulate(model, x, y, size):
    pieces = list(zip(x.split(size), y.split(size)))
    total = 0.0
    for number, (inputs, labels) in enumerate(pieces, 1):
        with nullcontext() if number == len(pieces) else model.no_sync():
            loss = F.cross_entropy(model(inputs), labels, reduction="sum") / len(x)
            loss.backward()
        total += loss.item()
    return total


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(0)

    features = torch.randn(232, 16)
    data = TensorDataset(features, features[:, :4].argmax(dim=1))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=32, sampler=sampler)
    net = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Dropout(0.1), nn.Linear(48, 4))
    model = DDP(net.to(device), device_ids=[local_rank], gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader))

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = accumulate(model, x.to(device), y.to(device), MICRO_BATCH[local_rank])
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
