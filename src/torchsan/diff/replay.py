"""Run a capsule's op. This is the program that `torchsan replay` starts, under the settings that it was given."""

import pickle
import runpy
import sys
import time

import torch
from torch import Tensor

from torchsan.config.sides import SideSettings
from torchsan.diff.capsule.capsules import unpacked
from torchsan.diff.record.mismatches import described
from torchsan.diff.record.recorder import REFUSALS
from torchsan.diff.reference import tolerance
from torchsan.diff.reference.op_call import laid_out_like, widened
from torchsan.recordings import Capsule, Replayed
from torchsan.recordings.capsule import ATTEMPTS, SECONDS
from torchsan.recordings.records import encode_record
from torchsan.stored.files import Unreadable


def replay(folder: str, capsule: Capsule, settings: SideSettings) -> Replayed:
    device = "cuda" if settings.needs_real_gpu or settings.virtual_gpus else "cpu"

    def adapt(memory: Tensor, may_move: bool) -> Tensor:
        memory = widened(memory) if "fp64" in settings else memory
        return memory.to(device) if may_move else memory

    case, expected, allowed = unpacked(folder, capsule, adapt)
    run = torch.compile(case.op.call) if "compile" in settings else case.op.call
    deadline, attempts = time.monotonic() + SECONDS, 0
    while attempts < ATTEMPTS and (not attempts or time.monotonic() < deadline):
        attempts += 1
        fresh = case.with_fresh_targets(lambda tensor: laid_out_like(tensor, tensor).to(tensor.device))
        try:
            with torch.autocast(device, torch.bfloat16, enabled="autocast" in settings):
                results = fresh.results(run(fresh.values))
        except REFUSALS as error:
            raise Unreadable(f"torch refuses the call in {folder} under {settings}: {error!s:.300}") from error
        result = results[capsule.result] if 0 <= capsule.result < len(results) else None
        if result is None or not result.shape == expected.shape == allowed.shape or not result.numel():
            raise Unreadable(f"{folder} is damaged: the op does not give a result of the shape that it expects")
        coarser = max(1.0, tolerance.rounding_of(fresh, result) / capsule.rounding)
        miss = described(result, expected, allowed * coarser)
        if miss.share > 1:
            return Replayed(attempts, miss)
    return Replayed(attempts)


def main() -> None:
    question, answer, preload = sys.argv[1:]
    with open(question, "rb") as asked:  # The supervisor has read and checked the capsule.
        folder, capsule, settings = pickle.load(asked)
    kept = runpy.run_path(preload) if preload else None  # Kernels stay registered only while their library lives.
    try:
        replayed = replay(folder, capsule, settings)
    except Unreadable as error:
        replayed = Replayed(refusal=str(error))
    with open(answer, "wb") as file:
        file.write(encode_record(replayed))
    del kept
