"""A forked process uses CUDA after its parent did."""

from torch.utils.data import get_worker_info

from torchsan.checks.check import on
from torchsan.checks.device.strays import origin_label
from torchsan.checks.labels import finding
from torchsan.findings import Finding
from torchsan.findings.rules.device import CUDA_IN_FORKED_PROCESS
from torchsan.probe.events.faults import CudaAfterFork
from torchsan.probe.tensors.origins import origin_of


@on(CudaAfterFork)
def forked_process(fault: CudaAfterFork) -> Finding:
    inherited = fault.inherited
    if inherited is None:  # Collating makes room on the device of what the dataset returned.
        inherited = next((tensor for tensor in fault.scene.tensors() if tensor.is_cuda), None)
    in_worker = get_worker_info() is not None
    return finding(
        CUDA_IN_FORKED_PROCESS,
        fault.scene,
        f"a forked {'DataLoader worker' if in_worker else 'process'} uses CUDA, which its parent had already started",
        cause=None if inherited is None else origin_label(origin_of(inherited), "what it works on"),
        symptom="CUDA does not survive a fork",
        fix="return cpu tensors from the dataset, and move each batch in the training loop"
        if in_worker
        else 'start the process with `multiprocessing.get_context("spawn")`',
        subject="worker" if in_worker else "process",
    )
