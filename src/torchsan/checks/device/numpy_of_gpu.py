"""A GPU tensor is handed to NumPy."""

import ast

import torch

from torchsan.checks.check import on
from torchsan.checks.device.moves import operand_at
from torchsan.checks.device.strays import origin_label
from torchsan.checks.edits import before_attribute, suffixed, surrounded
from torchsan.checks.labels import finding, labels, name_of, where
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.device import NUMPY_OF_GPU_TENSOR
from torchsan.probe.code import source
from torchsan.probe.events.faults import NumpyOfGpu
from torchsan.probe.tensors.origins import origin_of


@on(NumpyOfGpu)
def numpy_of_gpu(fault: NumpyOfGpu) -> Finding:
    site, tensor = fault.scene.site, fault.tensor
    call = source.call_at(site) if site else None
    method = call.func if call and isinstance(call.func, ast.Attribute) and call.func.attr == "numpy" else None
    # A tensor's own `numpy` runs in no Python frame. Another object's would not take `.cpu()`.
    is_direct = call and not call.args and all(inner.code.co_name != "numpy" for _, inner in fault.scene.frames)
    conversion = ".detach().cpu()" if tensor.requires_grad else ".cpu()"
    or_item = ", or keep `.item()` of it" if tensor.numel() == 1 else ""
    edits = before_attribute(site, method, conversion) if site and method and is_direct else []
    return finding(
        NUMPY_OF_GPU_TENSOR,
        fault.scene,
        f"NumPy cannot read {name_of(tensor, fault.scene)}, which is on {where(tensor)}",
        cause=None,
        symptom="needs host memory" if method else "converts its arguments to NumPy arrays",
        trail=labels(origin_label(origin_of(tensor), "the tensor")),
        fix=f"copy it to the host first with `{conversion}`{or_item}",
        edits=edits or _copied(fault, conversion),
    )


def _copied(fault: NumpyOfGpu, conversion: str) -> list[Edit]:
    """Copy the argument that NumPy was to convert: a tensor, or a list of them."""
    site = fault.scene.site
    call, frame = site and source.call_at(site), site and fault.scene.frame_running(site.code)
    if site is None or call is None or frame is None:
        return []
    for argument in call.args:
        items = source.value_of(argument, frame)
        is_flat = type(items) is list and all(isinstance(item, torch.Tensor) for item in items)
        if is_flat and any(item is fault.tensor for item in items):
            return surrounded(site, argument, f"[each{conversion} for each in ", "]")
    operand = operand_at(fault.scene, fault.tensor)
    return suffixed(site, operand, conversion) if operand in call.args and operand else []
