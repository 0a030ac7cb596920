"""What NCCL refuses: CPU tensors, and two ranks on one GPU."""

import ast
import os

import torch

from torchsan.checks.check import on
from torchsan.checks.device.strays import device_expression, origin_label
from torchsan.checks.edits import before_statement, imported_as, with_device
from torchsan.checks.labels import finding, name_of, where
from torchsan.findings import Edit, Finding
from torchsan.findings.rules.device import CPU_TENSOR_IN_NCCL, RANKS_SHARE_GPU
from torchsan.probe.code import source
from torchsan.probe.code.frames import Stack
from torchsan.probe.events.faults import CpuInNccl, SharedGpu
from torchsan.probe.tensors.origins import origin_of


@on(CpuInNccl)
def cpu_tensor(fault: CpuInNccl) -> Finding:
    origin, own_gpu = origin_of(fault.tensor), torch.device("cuda", torch.cuda.current_device())
    return finding(
        CPU_TENSOR_IN_NCCL,
        fault.scene,
        f"NCCL is given {name_of(fault.tensor, fault.scene)}, which is on the cpu",
        cause=origin_label(origin),
        symptom="NCCL carries GPU tensors only",
        fix="put it on this rank's GPU",
        edits=with_device(origin, device_expression(origin, fault.scene, own_gpu)),
    )


@on(SharedGpu)
def shared_gpu(fault: SharedGpu) -> Finding:
    return finding(
        RANKS_SHARE_GPU,
        fault.scene,
        f"ranks {fault.ranks[0]} and {fault.ranks[1]} both use {where(fault.tensor)}",
        cause=origin_label(origin_of(fault.tensor)),
        symptom="NCCL needs a GPU for each rank",
        fix="call `torch.cuda.set_device(local_rank)` in each rank, before anything goes to a GPU",
        subject="ranks",
        edits=_choosing_own_gpu(origin_of(fault.tensor).stack),
    )


def _choosing_own_gpu(placed: Stack) -> list[Edit]:
    """Select the rank's GPU before the statement that first used one, outside any class."""
    site = next((site for site in placed if source.enclosing(site, ast.ClassDef) is None), None)
    statement = site and source.enclosing(site, ast.stmt)
    if site is None or statement is None or (package := imported_as(torch, site)) is None:
        return []
    rank = f"{imported_as(torch.distributed, site)}.get_rank() % {package}.cuda.device_count()"
    if "LOCAL_RANK" in os.environ and (name := imported_as(os, site)):
        rank = f'int({name}.environ["LOCAL_RANK"])'
    return before_statement(site, statement, f"{package}.cuda.set_device({rank})")
