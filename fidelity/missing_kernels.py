"""Print the table of kernels that the CPU has and CUDA lacks, for src/torchsan/virtual/ops/missing_kernels.json.

OpInfo speaks of Python functions, and the virtual GPUs see the operators beneath them. So each function is traced on
the CPU. An operator and dtype are missing if only functions that CUDA lacks in that dtype ever use them.
"""

import contextlib
import json
import warnings
from collections import defaultdict

import torch
from op_db import dtypes_of, op_db, run, samples_of
from torch.utils._python_dispatch import TorchDispatchMode

from torchsan.virtual.ops.dtypes import kernel_name

MOST_SAMPLES = 12


class Trace(TorchDispatchMode):
    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.kernels = dtype, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        computes = not func.is_view and torch.Tag.inplace_view not in func.tags
        if computes and args and isinstance(args[0], torch.Tensor) and args[0].dtype == self.dtype:
            self.kernels.add(kernel_name(func.overloadpacket.__name__, args))
        return func(*args, **(kwargs or {}))


def kernels_behind(op, dtype):
    trace = Trace(dtype)
    for sample in samples_of(op, dtype, "cpu", MOST_SAMPLES):
        with contextlib.suppress(Exception), trace:
            run(op, sample)
    return trace.kernels


def missing_kernels():
    suspects = defaultdict(set)
    for op in op_db:
        for dtype in dtypes_of(op, "cpu") - dtypes_of(op, "cuda"):
            suspects[dtype] |= kernels_behind(op, dtype)
    for op in op_db:
        for dtype in dtypes_of(op, "cpu") & dtypes_of(op, "cuda") & suspects.keys():
            suspects[dtype] -= kernels_behind(op, dtype)
    table = defaultdict(list)
    for dtype, kernels in suspects.items():
        for kernel in kernels:
            table[kernel].append(str(dtype).removeprefix("torch."))
    return {kernel: " ".join(sorted(table[kernel])) for kernel in sorted(table)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    made_by = f"fidelity/missing_kernels.py, on torch {torch.__version__}"
    print(json.dumps({"format": 1, "made_by": made_by, "kernels": missing_kernels()}, indent=2))
