"""Run a file's scenarios one after another, on one group of ranks. Starting a group costs more than all of them."""

import datetime
import os
import socket
import sys

import torch
import torch._dynamo  # noqa: F401 (Once, before the fork.)
import torch.distributed as dist


def device():
    return torch.device("cuda", dist.get_rank()) if torch.cuda.is_available() else torch.device("cpu")


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def run(scenarios):
    """The number of ranks is the script's argument."""
    world = int(sys.argv[1])
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]), WORLD_SIZE=str(world))
    torch.multiprocessing.start_processes(_work, (scenarios,), nprocs=world, start_method="fork")


def _work(rank, scenarios):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=datetime.timedelta(seconds=90))
    for scenario in scenarios:
        torch.manual_seed(0)
        scenario(rank, dist.get_world_size())
        print(f"passed {scenario.__name__}\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
