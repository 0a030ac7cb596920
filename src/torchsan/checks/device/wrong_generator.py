"""A generator draws for another type of device than its own."""

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label, label_at
from torchsan.findings import Finding
from torchsan.findings.rules.device import WRONG_GENERATOR
from torchsan.probe.events.faults import WrongGenerator


@on(WrongGenerator)
def wrong_generator(fault: WrongGenerator) -> Finding:
    fix = f'use `torch.Generator("{fault.expected}")`, or draw on the {fault.found} device and move the result'
    cause = label_at(fault.created, f"draws {fault.found} tensors only")
    if not cause and fault.default_device_set and fault.expected == "cuda":
        cause = label(fault.default_device_set[0], "makes libraries draw on the GPU too, with their own cpu generators")
        fix = 'move tensors explicitly instead, or give the DataLoader `generator=torch.Generator("cuda")`'
    return finding(
        WRONG_GENERATOR,
        fault.scene,
        f"a {fault.found} generator is asked for a {fault.expected} tensor",
        cause=cause,
        symptom=f"draws a {fault.expected} tensor",
        fix=fix,
    )
