"""Hold torchsan to this machine's real GPUs: the virtual ones must agree with them, and the watch must do no harm."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from torchsan.runlog import EventWriter, Kind, RunDirectory
from torchsan.supervisor.judge import judge

COMMAND = (sys.executable, "-P", "-m", "torchsan.checkup.on_gpu")
STEPS = 100
TRAININGS = {"autocast": "workers, pinned memory and autocast", "graph": "a CUDA graph", "ddp": "DDP on 2 GPUs"}
"""DDP is last, so that no worker is forked from a process with what is left of a group."""


class Result(NamedTuple):
    has_passed: bool
    text: str
    details: Sequence[str] = ()


class GpuCheckup:
    def __init__(self, folder: Path, gpus: int, deadline: float) -> None:
        """Work in this folder, and give up once `time.monotonic` passes the deadline."""
        self._folder, self._gpus, self._deadline = folder, gpus, deadline

    def results(self) -> Iterator[Result]:
        yield from self._rules()
        yield from self._trainings()

    def _rules(self) -> Iterator[Result]:
        yield from self._run(["real"], ["virtual"])
        real, virtual = self._read("real"), self._read("virtual")
        codes, agreed = [code for code in real if code in virtual], 0
        for code in codes:
            (holds, outcome), (holds_virtually, virtual_outcome) = real[code], virtual[code]
            if holds and holds_virtually and ("Error: " in outcome or outcome == virtual_outcome):
                agreed += 1
            else:
                yield Result(False, code, [f"real:    {_brief(outcome)}", f"virtual: {_brief(virtual_outcome)}"])
        yield Result(0 < agreed == len(codes), f"real and virtual GPUs agree on {agreed} of {len(codes)} rules")

    def _trainings(self) -> Iterator[Result]:
        run = RunDirectory(str(self._folder / "run"))
        run.create()
        log = EventWriter(run)
        log.write(Kind.COMMAND_STARTED, command=[], virtual_gpus=0, real_gpus=self._gpus)
        names = [name for name in TRAININGS if name != "ddp" or self._gpus > 1]
        failures = list(self._run(["0", str(STEPS), *names], *[["1", str(STEPS), "ddp"]] * ("ddp" in names)))
        log.write(Kind.COMMAND_ENDED, status=len(failures), interrupted_by=None)
        yield from (_compared(TRAININGS[name], *runs) for name, runs in self._read("0").items())
        yield from failures
        verdict = judge([run])
        found = [f"{each.rule.id}: {each.message}" for each in verdict.findings]
        found += [f"{each.outcome}: {each.message}" for each in verdict.problems]
        if found or not failures:
            yield Result(not found, "the watch finds nothing in these correct trainings", found)

    def _run(self, *parts: list[str]) -> Iterator[Result]:
        """Run the parts side by side, and yield a result for each that breaks off."""
        with contextlib.ExitStack() as stack:
            processes = {}
            for part in parts:
                output = stack.enter_context((self._folder / f"{part[0]}.txt").open("w+", errors="replace"))
                process = subprocess.Popen([*COMMAND, str(self._folder), *part], stdout=output, stderr=output)
                stack.callback(_end, process)
                processes[f"rank {part[0]}" if part[1:] else f"the {part[0]} GPU"] = process, output
            for name, (process, output) in processes.items():
                try:
                    trouble = f"broke off with status {process.wait(self._deadline - time.monotonic())}"
                except subprocess.TimeoutExpired:
                    trouble = "ran out of time"
                if process.returncode != 0:
                    output.seek(0)
                    yield Result(False, f"{name} {trouble}", output.read().splitlines()[-12:])

    def _read(self, part: str) -> dict[str, Any]:
        path = self._folder / f"{part}.jsonl"
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return dict(map(json.loads, lines))


def _end(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for worker in psutil.Process(process.pid).children(recursive=True):
                worker.kill()
        process.kill()
        process.wait()


def _brief(outcome: str) -> str:
    return outcome.partition("\n")[0][:200]


def _compared(name: str, first: dict[str, Any], plain: dict[str, Any], watched: dict[str, Any]) -> Result:
    cost = f"{plain['seconds'] * 1000:.2f} ms a step, and {watched['seconds'] * 1000:.2f} ms watched"
    if first["losses"] != plain["losses"]:
        return Result(True, f"{name}: {cost}", ["the losses cannot be compared: they differ between unwatched runs"])
    for step, (expected, got) in enumerate(zip(plain["losses"], watched["losses"], strict=True)):
        if expected != got:
            return Result(False, f"{name}: {cost}", [f"the loss of step {step} is {expected}, but {got} watched"])
    return Result(True, f"{name}: the same losses; {cost}")
