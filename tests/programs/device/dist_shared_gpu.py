"""Every rank uses the plain device "cuda" and none selects its own GPU, so both ranks sit on GPU 0.

rule: device/ranks-share-gpu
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


def setup():
    if FIXED:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    return torch.device("cuda")  # cause


def main():
    device = setup()
    torch.manual_seed(0)
    x = torch.randn(128, 14)
    data = TensorDataset(x, (x[:, :2].prod(dim=1, keepdim=True) > 0).float())
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)

    net = nn.Sequential(nn.Linear(14, 28), nn.ReLU(), nn.Linear(28, 1)).to(device)  # cause
    model = DDP(net)  # cause
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            loss = F.binary_cross_entropy_with_logits(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
