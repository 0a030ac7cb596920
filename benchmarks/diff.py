"""What `torchsan diff` costs, and whether honest settings get a finding.

    python benchmarks/diff.py speed [--steps N]
    python benchmarks/diff.py honest [--steps N] [--python OTHER/bin/python]

Times are the CPU time of whole commands on one thread, start-up included.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from trainers import print_table

TORCHSAN = [sys.executable, "-m", "torchsan"]


def train(workload, steps):
    from workloads import build, train_step

    model, optimizer, batches = build(workload, "cpu")
    for batch in itertools.islice(itertools.cycle(batches), steps):
        train_step(model, optimizer, *batch)


def program(workload, steps):
    return [__file__, "train", "--workloads", workload, "--steps", str(steps)]


def run(command):
    """Its CPU seconds, and the peak memory of its largest process in MiB."""
    with tempfile.TemporaryDirectory() as state, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive", "XDG_STATE_HOME": state}
        process = subprocess.Popen(command, env=environment, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(map(str, command))} did not end clean:\n{output.read()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def speed(workload, steps):
    plain = [sys.executable, *program(workload, steps)]
    before, _ = run(plain)
    seconds, peak = run([*TORCHSAN, "diff", "--a", "cpu", "--b", "threads=1", *program(workload, steps)])
    after, plain_peak = run(plain)
    return (
        f"{before + after:.1f} s",
        f"{seconds:.1f} s",
        f"{seconds / (before + after):.2f}",
        f"{plain_peak}",
        f"{peak}",
    )


def honest(workload, steps, settings):
    with tempfile.TemporaryDirectory() as folder:
        for number, setting in enumerate(["threads=1", *settings]):
            out, report = Path(folder, str(number)), Path(folder, "report.json")
            run([*TORCHSAN, "record", "--out", out, "--with", setting, *program(workload, steps)])
            if number:
                run([*TORCHSAN, "compare", "--json", report, Path(folder, "0"), out])
                print(f"{workload}: {json.loads(report.read_text())['summary']}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["speed", "honest", "train"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workloads", nargs="+", default=["mlp", "cnn", "transformer"])
    parser.add_argument("--python", help="an environment with another torch")
    options = parser.parse_args()
    if options.task == "train":
        train(*options.workloads, options.steps)
    elif options.task == "speed":
        rows = {workload: speed(workload, options.steps) for workload in options.workloads}
        print_table(f"{options.steps} steps", ["two plain runs", "`diff`", "ratio", "plain MiB", "`diff` MiB"], rows)
    else:
        settings = ["threads=2", "mkldnn=off", "fp64", *([f"python={options.python}"] if options.python else [])]
        for workload in options.workloads:
            honest(workload, options.steps, settings)


if __name__ == "__main__":
    main()
