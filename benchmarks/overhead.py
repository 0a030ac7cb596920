"""Step time under torchsan, as a ratio to the plain CPU run.

One process per setting stays alive, and they take turns at a few steps each, so that a machine whose speed drifts
slows all alike. A process can also be lucky in its memory layout, so all are started several times. The second
plain process shows the noise.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads.py")
STEPS_PER_TURN = {"mlp": 50, "cnn": 2, "transformer": 2}
SETTINGS = {"plain": None, "plain again": None, "--gpus 0": 0, "--gpus 1": 1}
WARM_UP_TURNS = 3


def start(workload: str, gpus: int | None, run_dir: str) -> subprocess.Popen[str]:
    watcher = [] if gpus is None else ["-m", "torchsan", "run", "--gpus", str(gpus), "--run-dir", run_dir]
    command = [sys.executable, *watcher, str(WORKLOADS), workload, "cuda" if gpus else "cpu"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, text=True, **pipes)


def take_turn(process: subprocess.Popen[str], steps: int) -> float:
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def measure(workload: str, turns: int) -> list[dict[str, float]]:
    with contextlib.ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in SETTINGS}
        processes = {name: stack.enter_context(start(workload, gpus, folders[name])) for name, gpus in SETTINGS.items()}
        rounds = [
            {name: take_turn(process, STEPS_PER_TURN[workload]) for name, process in processes.items()}
            for _ in range(WARM_UP_TURNS + turns)
        ]
    return rounds[WARM_UP_TURNS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(STEPS_PER_TURN))
    parser.add_argument("--starts", type=int, default=5, help="how often the processes are started afresh")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    print(f"| Workload | {' | '.join(SETTINGS)} |\n{'| --- ' * (len(SETTINGS) + 1)}|")
    for workload in options.workloads:
        rounds = [seconds for _ in range(options.starts) for seconds in measure(workload, options.turns)]
        plain, *others = ([seconds[name] for seconds in rounds] for name in SETTINGS)
        ratios = (statistics.quantiles(a / b for a, b in zip(seconds, plain, strict=True)) for seconds in others)
        cells = " | ".join(f"{median:.2f} ({low:.2f}-{high:.2f})" for low, median, high in ratios)
        print(f"| {workload} | {statistics.median(plain) * 1000:.2f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main()
