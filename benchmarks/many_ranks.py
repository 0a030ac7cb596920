"""Time and memory to analyse generated logs, at several lengths. In the last collective one rank does otherwise."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time

from torchsan.runlog import RunDirectory
from torchsan.runlog.ranks import GroupDefined, Issued, Joined, StackDefined
from torchsan.supervisor.ranks import RankWatch


def write_logs(run: RunDirectory, ranks: int, collectives: int) -> None:
    def line(kind: str, record: tuple) -> str:
        return json.dumps([kind, *record]) + "\n"

    calls = (
        Issued(0, "all_reduce", "float32[1024], SUM", 0, step=n, progress=[n], path=[]) for n in range(collectives)
    )
    body = "".join(line("issued", call) for call in calls)
    for rank in range(ranks):
        with open(os.path.join(run.ranks, f"{rank}.0000.jsonl"), "w") as file:
            file.write(line("joined", Joined("job", rank, ranks, may_restart=False)))
            file.write(line("stack", StackDefined(0, [["train.py", 1, "", 0, 0]])))
            file.write(line("group", GroupDefined(0, "0", None)) + body)
            file.write(line("issued", Issued(0, "broadcast" if rank == ranks // 2 - 1 else "barrier", "", 0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collectives", nargs="*", type=int, default=[1000, 10_000])
    parser.add_argument("--ranks", type=int, default=1024)
    options = parser.parse_args()
    for collectives in options.collectives:
        with tempfile.TemporaryDirectory() as folder:
            run = RunDirectory(folder)
            run.create()
            write_logs(run, options.ranks, collectives)
            started, watch = time.process_time(), RankWatch([run])
            watch.catch_up()
            (finding,) = watch.faults()
            seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
        each = seconds / options.ranks / collectives * 1e6
        print(
            f"{options.ranks} x {collectives}: {seconds:.0f} s, {each:.1f} us per call, {peak} MiB; {finding.message}"
        )


if __name__ == "__main__":
    main()
