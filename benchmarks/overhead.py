"""Step time and peak memory under torchsan and its peers, as ratios to the plain CPU run.

One process per setting stays alive, and they take turns at a few steps each, so that a machine whose speed drifts
slows all alike. A process can also be lucky in its memory layout, so all are started several times. The second
plain process shows the noise.
"""

import argparse
import contextlib
import random
import statistics

from trainers import Setting, print_table, spread, started

STEPS_PER_TURN = {"mlp": 50, "hand-mlp": 50, "deep-mlp": 8, "cnn": 2, "transformer": 2}
WARM_UP_TURNS = 4
DETAIL = (*Setting().environment, ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"))
TABLES = {
    "one process": {
        "plain": Setting(),
        "plain again (the noise)": Setting(),
        "`--gpus 0`": Setting(0),
        "`--gpus 1`": Setting(1),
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
    },
}


def measure(workload, settings, turns, after):
    order = random.Random(0)
    with contextlib.ExitStack() as stack:
        trainers = [(name, stack.enter_context(started(workload, setting))) for name, setting in settings.items()]
        for _, trainer in trainers if after else ():
            trainer.take_turn(after)
        rounds = [
            {
                name: trainer.take_turn(STEPS_PER_TURN[workload])
                for name, trainer in order.sample(trainers, len(trainers))
            }
            for _ in range(WARM_UP_TURNS + turns)
        ]
    return rounds[WARM_UP_TURNS:]


def report(title, settings, rounds_by_workload):
    times, peaks = {name: [] for name in settings}, {name: [] for name in settings if "--gpus" in name}
    plain_peaks = []
    for rounds in rounds_by_workload.values():
        for name in times:
            times[name].append(spread(turns[name].cpu / turns["plain"].cpu for turns in rounds))
        times["plain"][-1] = f"{statistics.median(turns['plain'].cpu for turns in rounds) * 1000:.2f} ms"
        plain_peaks.append(f"{statistics.median(turns['plain'].peak for turns in rounds):.0f} MiB")
        for name in peaks:
            peaks[name].append(f"{statistics.median(turns[name].peak / turns['plain'].peak for turns in rounds):.2f}")
    print_table(f"Step time, {title}", list(rounds_by_workload), times)
    print_table(f"Peak memory, {title}", list(rounds_by_workload), {"plain": plain_peaks, **peaks})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(STEPS_PER_TURN)}")
    parser.add_argument("--only", default="", help="only the tables, or else the rows, with this in their name")
    parser.add_argument("--starts", type=int, default=2, help="how often the processes are started afresh")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument(
        "--after", type=int, default=0, metavar="STEPS", help="take so many steps before the first turn"
    )
    options = parser.parse_args()
    for title, table in TABLES.items():
        settings = {name: each for name, each in table.items() if options.only in f"{title} {name}" or name == "plain"}
        usual = [name for name in STEPS_PER_TURN if "-" not in name or not table["plain"].ranks]
        if len(settings) > 1:
            rounds = {
                workload: [
                    turns
                    for _ in range(options.starts)
                    for turns in measure(workload, settings, options.turns, options.after)
                ]
                for workload in options.workloads or usual
            }
            report(f"{title}, after {options.after} steps" if options.after else title, settings, rounds)


if __name__ == "__main__":
    main()
