"""Start a workload under a setting, and ask it for steps."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

WORKLOADS = Path(__file__).with_name("workloads.py")
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""Else the heap's layout decides whether glibc returns memory in every step, which moves the cnn by a quarter."""


class Setting(NamedTuple):
    gpus: int | None = None
    """None without torchsan."""
    arguments: tuple[str, ...] = ()
    ranks: int = 0
    environment: tuple[tuple[str, str], ...] = (("OMP_NUM_THREADS", "1"),)
    disabled: tuple[str, ...] = ()
    """Families of checks."""


class Turn(NamedTuple):
    cpu: float
    """Seconds for the median step."""
    wall: float
    """Seconds per step."""
    peak: float
    """MiB"""
    mean_cpu: float
    """Seconds for the mean step. Only this shows the few steps in which the checks run."""


class Trainer(NamedTuple):
    process: subprocess.Popen
    run_dir: Path

    def begin_turn(self, steps):
        print(steps, file=self.process.stdin, flush=True)

    def end_turn(self):
        if not (figures := self.process.stdout.readline().split()):
            raise EOFError
        return Turn(*map(float, figures))

    def take_turn(self, steps):
        self.begin_turn(steps)
        return self.end_turn()


@contextlib.contextmanager
def started(workload, setting):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        options = ["--gpus", str(setting.gpus), "--run-dir", folder, "--fail-on", "error"]  # deep-mlp cannot learn.
        options += [f"--disable={family}" for family in setting.disabled]
        watcher = [sys.executable, "-m", "torchsan", "run", *options, "--"]
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={setting.ranks}"]
        command = [
            *(watcher if setting.gpus is not None else ()),
            sys.executable,
            *(launcher if setting.ranks else ()),
            *(WORKLOADS, workload, "cuda" if setting.gpus else "cpu", *setting.arguments),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        environment = os.environ | KEEP_FREED_MEMORY | dict(setting.environment)
        process = subprocess.Popen(command, env=environment, text=True, **pipes)
        try:
            with process:
                yield Trainer(process, Path(folder))
        finally:
            if process.returncode:  # An error may also have switched the watch off.
                errors.seek(0)
                sys.exit(f"{workload} under {setting} did not end clean:\n{errors.read()}")


def spread(values):
    low, median, high = statistics.quantiles(values)
    return f"{median:.2f} ({low:.2f}-{high:.2f})"


def print_table(title, columns, rows):
    for cells in [title, *columns], ["---"] * (len(columns) + 1), *([name, *row] for name, row in rows.items()):
        print("|", " | ".join(cells), "|")
    print(flush=True)
