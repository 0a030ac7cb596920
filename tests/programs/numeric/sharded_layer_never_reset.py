"""A model is sharded on the meta device, and one of its layers is left out of the initialisation after `to_empty`.

rule: numeric/uninitialised
gpus: 2
launch: torchrun
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 3))
fully_shard(model)
model.to_empty(device="cuda")  # cause
for layer in model if FIXED else model[::2]:
    layer.reset_parameters()
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dist.get_rank())
for _ in range(2):
    model(torch.randn(4, 8, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
