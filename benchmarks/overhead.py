"""Step time under torchsan, as a ratio to the plain CPU run.

Rounds are interleaved, so that a busy machine slows both sides alike. The second plain run shows the noise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).with_name("workloads.py")
SETTINGS = {"plain again": (None, "cpu"), "--gpus 0": (0, "cpu"), "--gpus 1": (1, "cuda")}


def measure(workload: str, gpus: int | None, device: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        watcher = [] if gpus is None else ["-m", "torchsan", "run", "--gpus", str(gpus), "--run-dir", folder]
        command = [sys.executable, *watcher, str(WORKLOADS), workload, "--device", device]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "transformer"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("| Workload | Plain step | " + " | ".join(SETTINGS) + " |")
    print("| --- " * (len(SETTINGS) + 2) + "|")
    for workload in options.workloads:
        plain, ratios = [], {name: [] for name in SETTINGS}
        for _ in range(options.rounds):
            plain.append(measure(workload, None, "cpu")["cpu_s_per_step"])
            for name, setting in SETTINGS.items():
                ratios[name].append(measure(workload, *setting)["cpu_s_per_step"] / plain[-1])
        cells = (f"{statistics.median(r):.2f} ({min(r):.2f}-{max(r):.2f})" for r in ratios.values())
        print(f"| {workload} | {statistics.median(plain) * 1000:.2f} ms | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
