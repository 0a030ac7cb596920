"""Every rank loads rank 0's checkpoint without map_location, so every rank puts a copy of it on GPU 0.

rule: device/loaded-onto-other-gpu
gpus: 2
launch: python
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv


def build(gpu):
    net = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 6))
    model = DDP(net.cuda(gpu), device_ids=[gpu])
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def fit(model, optimizer, generator, gpu):
    for _ in range(5):
        x = torch.randn(32, 12, generator=generator).cuda(gpu)
        loss = F.cross_entropy(model(x), x[:, :6].argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def resume(path, gpu):
    model, optimizer = build(gpu)
    checkpoint = torch.load(path, map_location=f"cuda:{gpu}") if FIXED else torch.load(path)  # cause
    model.module.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return model, optimizer


def worker(gpu, world, folder):
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", init_method=f"file://{folder}/rendezvous", rank=gpu, world_size=world)
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(30 + gpu)
    path = os.path.join(folder, "checkpoint.pt")

    model, optimizer = build(gpu)
    before = fit(model, optimizer, generator, gpu)
    if gpu == 0:
        torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, path)
    dist.barrier()

    model, optimizer = resume(path, gpu)
    after = fit(model, optimizer, generator, gpu)
    if gpu == 0:
        print(f"loss {before:.4f} when saved, {after:.4f} after resuming")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_folder:
        mp.spawn(worker, args=(2, run_folder), nprocs=2)
