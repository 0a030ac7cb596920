"""Run one part of the test on real GPUs, and write what came of it to the folder. `supervisor.gpu_checkup` calls it."""

import contextlib
import json
import runpy
import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from torchsan.checkup import training
from torchsan.checkup.cuda_rules import cuda_rules
from torchsan.checkup.self_tests import on_virtual_gpus, watched
from torchsan.compat.internals import import_compiler
from torchsan.runlog import RunDirectory

Training = Callable[[int, str], Iterator[torch.Tensor]]


def _train(train: Training, steps: int, folder: Path) -> dict[str, Any]:
    """Return the losses, and the median time from one step to the next."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    losses, times = zip(*((loss, time.perf_counter()) for loss in train(steps, str(folder))), strict=True)
    return {"losses": torch.stack(losses).tolist(), "seconds": statistics.median(b - a for a, b in pairwise(times))}


def _trainings(folder: Path, rank: int, steps: int, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Run each training twice as it is, which shows whether it repeats itself at all, and then under the watch."""
    # A copy, since the watch takes no file of its own package for the user's.
    script = runpy.run_path(shutil.copy(training.__file__, str(folder / f"training_{rank}.py")))
    torch.cuda.set_device(rank)
    for name in names:
        runs = [_train(script[name], steps, folder / f"{name}-{number}") for number in range(2)]
        with watched(RunDirectory(str(folder / "run")), virtual_gpus=0):
            runs.append(_train(script[name], steps, folder / f"{name}-watched"))
        yield name, runs


def _rules(on: contextlib.AbstractContextManager[object]) -> Iterator[tuple[str, Any]]:
    with on:
        yield from ((rule.code, rule.try_out()) for rule in cuda_rules())


def main(folder: str, part: str, steps: str = "0", *names: str) -> None:
    """`part` is "virtual" or "real" for the rules, and a rank for the trainings."""
    warnings.simplefilter("ignore")
    import_compiler()  # Else it would keep the first watch's wrappers.
    if part.isdecimal():
        results = _trainings(Path(folder), int(part), int(steps), list(names))
    else:
        results = _rules(on_virtual_gpus() if part == "virtual" else contextlib.nullcontext())
    with Path(folder, f"{part}.jsonl").open("w", encoding="utf-8") as file:
        for result in results:
            print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
