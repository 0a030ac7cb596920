"""A GPU tensor is handed to NumPy."""

import ast

from torchsan.checks.check import on
from torchsan.checks.device.strays import origin_label
from torchsan.checks.edits import before_attribute
from torchsan.checks.labels import finding, labels, name_of, where
from torchsan.findings import Finding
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
    return finding(
        NUMPY_OF_GPU_TENSOR,
        fault.scene,
        f"NumPy cannot read {name_of(tensor, fault.scene)}, which is on {where(tensor)}",
        cause=None,
        symptom="needs host memory" if method else "converts its arguments to NumPy arrays",
        trail=labels(origin_label(origin_of(tensor), "the tensor")),
        fix=f"copy it to the host first with `{conversion}`{or_item}",
        edits=before_attribute(site, method, conversion) if site and method and is_direct else [],
    )
