"""Whether cost and memory stay flat over a long run, and how 8 virtual GPUs share the cores."""

import argparse
import statistics

import psutil
from trainers import Setting, print_table, started

CHUNK = 500


def long_run(setting, steps):
    """A plain run takes short turns beside it, so that the ratio is free of the machine's drift."""
    ratios, cells = [], []
    with started("mlp", setting) as watched, started("mlp", setting._replace(gpus=None)) as plain:
        for done in range(CHUNK, steps + 1, CHUNK):
            turn = watched.take_turn(CHUNK)
            ratios.append(turn.mean_cpu / plain.take_turn(CHUNK // 10).mean_cpu)
            if done in (steps // 10, steps):
                supervisor = psutil.Process(watched.process.pid).memory_info().rss / 2**20
                disk = sum(file.stat().st_size for file in watched.run_dir.rglob("*") if file.is_file()) / 2**20
                ratio = statistics.median(ratios[-steps // 10 // CHUNK :])
                cells.append([f"{ratio:.2f}", f"{turn.peak:.0f} MiB", f"{supervisor:.0f} MiB", f"{disk:.1f} MiB"])
    return [f"{early} → {late}" for early, late in zip(*cells, strict=True)]


def seconds_per_step(setting):
    """With the threads that torchsan chooses."""
    with started("cnn", setting._replace(environment=())) as trainer:
        trainer.take_turn(2)
        return trainer.take_turn(8).wall


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help=f"a multiple of {CHUNK * 10}")
    steps = parser.parse_args().steps
    one = seconds_per_step(Setting(1))
    shared = {
        "DataParallel, one batch split 8 ways": seconds_per_step(Setting(8, ("--data-parallel",))),
        "torchrun, 8 batches": seconds_per_step(Setting(8, ranks=8)) / 8,
    }
    rows = {name: [f"{seconds / one:.2f}"] for name, seconds in shared.items()}
    print_table("cnn on 8 virtual GPUs", ["wall time per batch, over one GPU's"], rows)
    columns = ["step time over plain", "memory of a process", "memory of the supervisor", "run directory"]
    rows = {"`--gpus 1`": long_run(Setting(1), steps)}
    print_table(f"mlp, step {steps // 10:,} → {steps:,}", columns, rows)


if __name__ == "__main__":
    main()
