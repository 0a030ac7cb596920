"""What torchsan adds to the start of a process, and how soon `--help` answers."""

import subprocess
import sys
import time

from trainers import print_table, spread

ROUNDS = 15
# Started from within the command, so that the supervisor's own start is left out.
TIMER = """
import subprocess, sys, time
for code in sys.stdin:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, stdin=subprocess.DEVNULL)
    print(time.perf_counter() - started, flush=True)
"""
PROGRAMS = {"without torch": "pass", "`import torch`": "import torch"}


def timer(gpus=None):
    watcher = [] if gpus is None else [sys.executable, "-m", "torchsan", "run", "--gpus", str(gpus), "--"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([*watcher, sys.executable, "-c", TIMER], text=True, **pipes)


def seconds_for(process, code):
    print(code, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def seconds_for_help():
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "torchsan", "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main():
    rows = {}
    with timer() as plain, timer(0) as on_cpu, timer(2) as on_virtual:
        for name, code in PROGRAMS.items():
            rounds = [[seconds_for(each, code) for each in (plain, on_cpu, on_virtual)] for _ in range(ROUNDS + 1)][1:]
            added = (spread(times[column] - times[0] for times in rounds) for column in (1, 2))
            rows[name] = [spread(times[0] for times in rounds), *added]
    print_table("Start of a process, in seconds", ["plain", "added by `--gpus 0`", "added by `--gpus 2`"], rows)
    print(f"`torchsan --help`: {spread(seconds_for_help() for _ in range(ROUNDS))} s\n")


if __name__ == "__main__":
    main()
