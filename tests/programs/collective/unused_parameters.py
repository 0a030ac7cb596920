"""The model builds a layer that its forward never calls, so DDP waits for gradients that never come.

rule: collective/unused-parameters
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


class BoxDecoder(nn.Module):
    def __init__(self, width=32, queries=5):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.input_proj = nn.Linear(12, width)
        if not FIXED:
            self.level_proj = nn.Linear(width, width)  # cause
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.norm = nn.LayerNorm(width)
        self.boxes = nn.Linear(width, 4)

    def forward(self, patches):
        memory = self.input_proj(patches)
        queries = self.queries.expand(len(patches), -1, -1)
        attended, _ = self.attention(queries, memory, memory)
        return self.boxes(self.norm(queries + attended)).sigmoid()


def main():
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    dist.init_process_group("nccl")
    torch.manual_seed(0)

    model = DDP(BoxDecoder().to(device), device_ids=[local_rank])  # cause
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(1 + dist.get_rank())

    for step in range(6):
        patches = torch.randn(8, 16, 12, generator=generator).to(device)
        targets = torch.rand(8, 5, 4, generator=generator).to(device)
        loss = F.l1_loss(model(patches), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
