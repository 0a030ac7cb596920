"""A resume helper that holds a barrier is indented under the rank-0 logging block, so only rank 0 enters that barrier.

rule: collective/mismatch
gpus: 2
launch: torchrun
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

FIXED = "--fixed" in sys.argv
CONFIG = {"width": 32, "lr": 0.05, "steps": 8}


def restore(model, folder):
    path = os.path.join(folder, "latest.pt")
    step = 0
    if os.path.exists(path):
        state = torch.load(path, map_location="cpu")
        model.module.load_state_dict(state["model"])
        step = state["step"]
    dist.barrier()  # cause
    return step


def main(folder):
    local_rank = int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank = dist.get_rank()
    torch.manual_seed(0)

    net = nn.Sequential(nn.Linear(10, CONFIG["width"]), nn.GELU(), nn.Linear(CONFIG["width"], 4))
    model = DDP(net.to(device), device_ids=[local_rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=CONFIG["lr"])

    first_step = 0
    if rank == 0:  # cause
        print("configuration:", CONFIG)
        if not FIXED:
            first_step = restore(model, folder)  # cause
    if FIXED:
        first_step = restore(model, folder)

    generator = torch.Generator().manual_seed(100 + rank)
    for step in range(first_step, CONFIG["steps"]):
        x = torch.randn(16, 10, generator=generator).to(device)
        loss = F.cross_entropy(model(x), x[:, :4].argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_folder:
        main(run_folder)
