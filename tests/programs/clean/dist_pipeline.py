"""Three pipeline stages of one shape hold different weights, read the same batches, and pass activations by send and
recv.

gpus: 3
launch: python
"""

import socket

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STAGES, WIDTH, MICRO_BATCH = 3, 16, 8


def receive(source, device):
    buffer = torch.empty(MICRO_BATCH, WIDTH, device=device)
    dist.recv(buffer, src=source)
    return buffer


def run_batch(stage, x, y, rank, device):
    first, last = rank == 0, rank == STAGES - 1
    pending = []
    for features, targets in zip(x.split(MICRO_BATCH), y.split(MICRO_BATCH)):
        inputs = features.to(device) if first else receive(rank - 1, device).requires_grad_()
        outputs = inputs + stage(inputs)
        if last:
            outputs = F.mse_loss(outputs, targets.to(device)) * MICRO_BATCH / len(x)
        else:
            dist.send(outputs.detach(), dst=rank + 1)
        pending.append((inputs, outputs))
    for inputs, outputs in reversed(pending):
        outputs.backward(None if last else receive(rank + 1, device))
        if not first:
            dist.send(inputs.grad, dst=rank - 1)
    return sum(outputs.item() for _, outputs in pending) if last else None


def worker(rank, port):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=STAGES)
    shared = torch.Generator().manual_seed(0)
    signals = torch.randn(96, WIDTH, generator=shared)
    loader = DataLoader(TensorDataset(signals, signals.roll(1, dims=1)), batch_size=24, shuffle=True, generator=shared)

    torch.manual_seed(1 + rank)
    stage = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)).to(device)
    optimizer = torch.optim.Adam(stage.parameters(), lr=1e-2)
    for epoch in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            loss = run_batch(stage, x, y, rank, device)
            optimizer.step()
        if loss is not None:
            print(f"epoch {epoch} loss {loss:.4f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        free_port = probe.getsockname()[1]
    mp.spawn(worker, args=(free_port,), nprocs=STAGES)
