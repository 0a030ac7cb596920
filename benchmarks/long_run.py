"""The supervisor's memory and the run directory's size over a long training, alone or under DDP."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

TRAIN = """
import sys, torch
import torch.distributed as dist
from torch import nn

def train(rank, ranks, steps):
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
    if ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{sys.path[0]}/store", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        if rank == 0 and step % (steps // 10) == 0:
            print(step, flush=True)

if __name__ == "__main__":
    ranks, steps = map(int, sys.argv[1:])
    torch.multiprocessing.spawn(train, args=(ranks, steps), nprocs=ranks)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TRAIN)
        torchsan = [sys.executable, "-m", "torchsan"]
        command = ["run", "--gpus", "0", "--run-dir", "run", "train.py", str(options.ranks), str(options.steps)]
        with psutil.Popen([*torchsan, *command], cwd=folder, stdout=subprocess.PIPE, text=True) as supervisor:
            for step in supervisor.stdout:
                stored = sum(file.stat().st_size for file in Path(folder, "run").rglob("*"))
                memory, seconds = supervisor.memory_info().rss, sum(supervisor.cpu_times()[:2])
                print(
                    f"step {int(step):>7}: supervisor {memory / 2**20:.1f} MiB and {seconds:.1f} CPU seconds, "
                    f"run directory {stored / 2**20:.2f} MiB",
                    flush=True,
                )
        subprocess.run([*torchsan, "report", "run"], cwd=folder, check=True)


if __name__ == "__main__":
    main()
