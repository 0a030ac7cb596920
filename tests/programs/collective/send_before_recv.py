"""In a ring exchange every rank makes a blocking send before its recv, so each waits for the other to receive.

rule: collective/deadlock
gpus: 2
launch: python
"""

import socket
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

FIXED = "--fixed" in sys.argv
ROWS, WIDTH = 16384, 256


def rotate(block, rank, world):
    after, before = (rank + 1) % world, (rank - 1) % world
    incoming = torch.empty_like(block)
    if FIXED:
        operations = [dist.P2POp(dist.isend, block, after), dist.P2POp(dist.irecv, incoming, before)]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
    else:
        dist.send(block, dst=after)  # cause
        dist.recv(incoming, src=before)  # cause
    return incoming


def search(rank, world, port):
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    generator = torch.Generator().manual_seed(rank)
    queries = torch.randn(8, WIDTH, generator=generator).to(device)
    block = torch.randn(ROWS, WIDTH, generator=generator).to(device)
    dist.barrier()

    best = (queries @ block.T).amax(dim=1)
    for _ in range(world - 1):
        block = rotate(block, rank, world)
        best = torch.maximum(best, (queries @ block.T).amax(dim=1))

    print(f"rank {rank}: mean best score {best.mean().item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = probe.getsockname()[1]
    mp.spawn(search, args=(2, free_port), nprocs=2)
