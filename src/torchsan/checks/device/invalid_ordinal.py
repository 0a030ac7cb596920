"""The script uses a GPU that does not exist."""

import os
import re

import torch

from torchsan.checks.check import on
from torchsan.checks.edits import loading_to_cpu
from torchsan.checks.labels import finding
from torchsan.findings import Finding
from torchsan.findings.rules.device import INVALID_ORDINAL
from torchsan.probe.code.scene import Scene
from torchsan.probe.events.faults import Failure, InvalidOrdinal

SAVED_ELSEWHERE = re.compile(r"Attempting to deserialize object on CUDA device (\d+)")
IN_TORCH = ("Invalid device id", "invalid device ordinal", "is out of range. Please use a device index less than")
CHOOSE = "choose among the GPUs that `torch.cuda.device_count()` counts; if the real machine has more, raise --gpus"


@on(InvalidOrdinal)
def used(fault: InvalidOrdinal) -> Finding:
    return _finding(fault.scene, f"cuda:{fault.index}", CHOOSE)


@on(Failure)
def refused_by_torch(failure: Failure) -> Finding | None:
    if saved := SAVED_ELSEWHERE.search(str(failure.error)):
        return _finding(failure.scene, f"cuda:{saved[1]}", 'load the checkpoint with `map_location="cpu"`')
    if any(text in str(failure.error) for text in IN_TORCH):
        return _finding(failure.scene, "the GPU that is asked for", CHOOSE)
    return None


def _finding(scene: Scene, device: str, fix: str) -> Finding:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    existing = {0: "no GPU", 1: "only cuda:0"}.get(count, f"only cuda:0 to cuda:{count - 1}")
    return finding(
        INVALID_ORDINAL,
        scene,
        f"{device} does not exist: this process sees {existing}",
        cause=None,
        symptom=f"uses {device}",
        notes=[]
        if visible is None
        else [f"CUDA_VISIBLE_DEVICES is {visible!r}, and the visible GPUs are numbered from 0"],
        fix=fix,
        subject=device,
        edits=loading_to_cpu(scene.site),
    )
