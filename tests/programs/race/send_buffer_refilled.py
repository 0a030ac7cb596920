"""A pipeline's first stage refills its one send buffer before the previous `isend` is known to have ended.

rule: race/unawaited-collective
gpus: 2
launch: torchrun
ranks: [0]
"""

import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
buffer, requests = torch.empty(4, 8, device="cuda"), []
for micro_batch in range(3):
    if dist.get_rank() == 0:
        if FIXED and requests:
            requests.pop().wait()
        buffer.fill_(micro_batch)
        requests.append(dist.isend(buffer, 1))  # cause
    else:
        dist.recv(buffer, 0)
        print(buffer.sum().item())
for request in requests:
    request.wait()
dist.barrier()
dist.destroy_process_group()
