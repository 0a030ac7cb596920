"""A module computes on a GPU, and its result ends up on the CPU by accident."""

from typing import Any

import torch

from torchsan.checks.check import on
from torchsan.checks.device.strays import origin_label, stray_in
from torchsan.checks.edits import with_device
from torchsan.checks.labels import device_name, finding, label, labels
from torchsan.findings import Finding
from torchsan.findings.rules.device import OUTPUT_LEFT_GPU
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel.parallel_call import ParallelFailure
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.events.program import ModuleReturn
from torchsan.probe.tensors.origins import Origin, origin_of
from torchsan.probe.values import tensors_in


@on(ModuleReturn)
def returned_on_cpu(call: ModuleReturn) -> Finding | None:
    # A module that takes CPU inputs is offloading, and a result that is not trained on is being collected.
    if not any(tensor.is_cuda for tensor in call.inputs):
        return None
    for output in _written_from_gpu(call.output):
        if output.requires_grad:
            return _finding(origin_of(output), call.scene, "the result is on the cpu from here on")
    return None


@on(MixedDevices, before="device.dropped_move")
def used_on_gpu(fault: MixedDevices) -> Finding | None:
    stray = stray_in(fault)
    if stray.origin.write is None:
        return None
    return _finding(stray.origin, fault.scene, f"fails here, where it meets a tensor on {stray.partner.device}")


@on(ParallelFailure, before="dataparallel.module_off_first_gpu")
def gathered(failure: ParallelFailure) -> Finding | None:
    for output in _written_from_gpu(failure.call.replicas[0].output if failure.is_in_gather else None):
        return _finding(origin_of(output), failure.scene, "DataParallel cannot gather cpu tensors")
    return None


def _written_from_gpu(output: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(output) if origin_of(tensor).write]


def _finding(origin: Origin, scene: Scene, symptom: str) -> Finding:
    assert origin.write is not None
    gpu, written_at = device_name(origin.write.source), origin.write.stack[0]
    function = written_at.code.co_qualname
    subject = "the script" if function == "<module>" else f"`{function}`"
    model = next(
        (name.name for name in origin.device_names if name.is_tensor and name.gpu == origin.write.source), None
    )
    return finding(
        OUTPUT_LEFT_GPU,
        scene,
        f"{subject} computes on {gpu}, but collects the result in a cpu tensor",
        cause=origin_label(origin),
        trail=labels(label(written_at, f"copies from {gpu} to the cpu, with no error")),
        symptom=symptom,
        notes=["`model.to(...)` moves parameters and buffers, not tensors that `forward` creates"],
        fix=f"create it on the device of `{model}`" if model else f"create it on {gpu}",
        edits=with_device(origin, model and f"{model}.device"),
    )
