"""Step time and peak memory under torchsan and its peers, as ratios to the plain CPU run.

Each setting in turn shares one core with the plain process, and both are measured in CPU time, so that a busy machine
slows them alike. A process can also be lucky in its memory layout, so all are started several times. The second plain
process shows the noise.
"""

import argparse
import contextlib
import os
import statistics
from collections import defaultdict

from trainers import Setting, print_table, spread, started

WORKLOADS = ["mlp", "thin", "cnn", "transformer"]
MORE_WORKLOADS = ["hand-mlp", "deep-mlp", "ema-thin"]
QUICK = {"plain", "`--gpus 0`", "`--gpus 1`", "`--gpus 2`", "`TORCH_DISTRIBUTED_DEBUG=DETAIL`"}
SECONDS_PER_TURN = 0.25
DETAIL = (*Setting().environment, ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"))
TABLES = {
    "one process": {
        "plain": Setting(),
        "plain again (the noise)": Setting(),
        "`--gpus 0`": Setting(0),
        "`--gpus 1`": Setting(1),
        "`--gpus 1`, without `training`": Setting(1, disabled=("training",)),
        "`--gpus 1`, without `race`, `memory` and `autograd`": Setting(1, disabled=("race", "memory", "autograd")),
        "`--gpus 1`, bf16 autocast": Setting(1, ("--half", "bfloat16")),
        "`--gpus 1`, fp16 autocast": Setting(1, ("--half", "float16")),
        "`detect_anomaly`": Setting(None, ("--peer", "detect_anomaly")),
        "a NaN check per operator": Setting(None, ("--peer", "nan_mode")),
        "`DebugMode`": Setting(None, ("--peer", "debug_mode")),
        "floor of the watch": Setting(None, ("--peer", "floor_of_watch")),
        "floor of a virtual GPU": Setting(None, ("--peer", "floor_of_virtual_gpu")),
    },
    "DDP on 2 ranks": {
        "plain": Setting(ranks=2),
        "plain again (the noise)": Setting(ranks=2),
        "`--gpus 0`": Setting(0, ranks=2),
        "`--gpus 2`": Setting(2, ranks=2),
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL`": Setting(ranks=2, environment=DETAIL),
        "floor of the watch": Setting(None, ("--peer", "floor_of_watch"), ranks=2),
        "floor of a virtual GPU": Setting(None, ("--peer", "floor_of_virtual_gpu"), ranks=2),
    },
}


def measure(workload, settings, turns, after):
    """Return pairs of turns for each setting: the plain process's and its own, which take the same CPU time."""

    def take_turn(name):
        for each in "plain", name:
            trainers[each].begin_turn(max(round(SECONDS_PER_TURN / latest[each].cpu), 1))
        pair = latest["plain"], latest[name] = trainers["plain"].end_turn(), trainers[name].end_turn()
        return pair

    core = ("--core", str(max(os.sched_getaffinity(0)))) if hasattr(os, "sched_getaffinity") else ()
    with contextlib.ExitStack() as stack:
        trainers = {
            name: stack.enter_context(started(workload, setting._replace(arguments=(*setting.arguments, *core))))
            for name, setting in settings.items()
        }
        latest = {name: [each.take_turn(after - 2), each.take_turn(2)][-1] for name, each in trainers.items()}
        pairs = {name: [] for name in settings if name != "plain"}
        for name in [*pairs] * turns:
            pairs[name].append(take_turn(name))
    return pairs


def report(title, pairs_by_workload):
    times, means, peaks = defaultdict(list), defaultdict(list), defaultdict(list)
    for by_name in pairs_by_workload.values():
        plain = [plain for pairs in by_name.values() for plain, _ in pairs]
        times["plain"].append(f"{statistics.median(turn.cpu for turn in plain) * 1000:.2f} ms")
        peaks["plain"].append(f"{statistics.median(turn.peak for turn in plain):.0f} MiB")
        for name, pairs in by_name.items():
            times[name].append(spread(own.cpu / plain.cpu for plain, own in pairs))
            if "--gpus" in name:
                means[name].append(f"{statistics.mean(own.mean_cpu / plain.mean_cpu for plain, own in pairs):.2f}")
                peaks[name].append(f"{statistics.median(own.peak / plain.peak for plain, own in pairs):.2f}")
    for heading, rows in ("Step time", times), ("Mean step time", means), ("Peak memory", peaks):
        if rows:
            print_table(f"{heading}, {title}", list(pairs_by_workload), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS + MORE_WORKLOADS)}, fsdp-thin")
    parser.add_argument("--only", default="", help="only the tables, or else the rows, with this in their name")
    parser.add_argument("--quick", action="store_true", help="one start of the main rows, in about 5 minutes")
    parser.add_argument("--starts", type=int, help="how often the processes are started afresh (2)")
    parser.add_argument("--turns", type=int, default=10, help=f"of {SECONDS_PER_TURN} CPU seconds for each process")
    parser.add_argument("--after", type=int, default=20, metavar="STEPS", help="the steps before the first turn")
    options = parser.parse_args()
    if options.after < 3 or options.turns < 2:
        parser.error("it takes at least 3 steps before the first turn, and 2 turns")
    for title, table in TABLES.items():
        rows = [name for name in table if options.only in f"{title} {name}" and (name in QUICK or not options.quick)]
        settings = {name: table[name] for name in ("plain", *rows)}
        usual = WORKLOADS if options.quick or table["plain"].ranks else WORKLOADS + MORE_WORKLOADS
        if len(settings) > 1:
            pairs = {workload: defaultdict(list) for workload in options.workloads or usual}
            for workload in [*pairs] * (options.starts or (1 if options.quick else 2)):
                for name, taken in measure(workload, settings, options.turns, options.after).items():
                    pairs[workload][name] += taken
            report(f"{title}, after {options.after} steps", pairs)


if __name__ == "__main__":
    main()
