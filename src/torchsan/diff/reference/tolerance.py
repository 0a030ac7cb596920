"""How far an honest kernel may lie from the float64 result, as far as dtypes and shapes tell."""

import functools
import math

import torch
from torch import Tensor

from torchsan.compat.interception import is_on_real_gpu, product_precision
from torchsan.diff.reference.op_call import OpCall, is_inexact, tensors_of
from torchsan.diff.reference.ops import Op

SINGLE = torch.finfo(torch.float32).eps
DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype) and "x2" not in str(value)}
EPSILONS = {dtype: max(SINGLE, torch.finfo(dtype).eps) for dtype in DTYPES if is_inexact(dtype)}
COARSE = 1e-4
"""An epsilon above this is that of a 16-bit format, or of TF32."""
REDUCED_PRODUCTS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
MOST_GROWTH = 32768
WINOGRAD = 400
"""The epsilons that a fast convolution may lose: NNPACK's errs by about 100."""


def rounding_of(case: OpCall, result: Tensor) -> float:
    """The epsilon of the coarsest arithmetic behind a result. Float64 is held to the standard of float32."""
    op, rounding = case.op, EPSILONS.get(result.dtype, SINGLE)
    if not op.is_elementwise:
        rounding = max([rounding, *(EPSILONS.get(tensor.dtype, SINGLE) for tensor in case.tensors())])
    if op.is_matmul or op.is_convolution:
        for is_matmul in {op.is_matmul, True}:  # Without cuDNN, a convolution is a matrix product.
            precision = product_precision(on_gpu=is_on_real_gpu(result), is_matmul=is_matmul)
            rounding = max(rounding, REDUCED_PRODUCTS.get(precision, 0.0))
    return rounding


def relative(case: OpCall, result: Tensor, rounding: float) -> float:
    return few_roundings(rounding, elementwise=case.op.is_elementwise) + _summation_error(case, result, rounding)


def few_roundings(rounding: float, *, elementwise: bool) -> float:
    """The relative error of a short computation. Kernels for 16-bit formats round once or twice, at the end."""
    return rounding * (4 if rounding > COARSE else 8 if elementwise else 16)


@functools.cache
def negligible(dtype: torch.dtype, op: Op) -> float:
    """Return the size below which values or their squares are lost to underflow, or flushed to zero."""
    return max(torch.finfo(dtype).tiny, 1e-16 if op.squares else 1e-30) if is_inexact(dtype) else 0.0


def _summation_error(case: OpCall, result: Tensor, rounding: float) -> float:
    """Bound the error of a sum. Adding n terms one by one, as some kernels do, errs by about n / 8 epsilons."""
    if case.op.is_pointwise:
        return 0.0
    tensors = case.tensors()
    sizes = sorted((tensor.numel() for tensor in tensors), reverse=True) or [1]
    longest = max((max(tensor.shape, default=1) for tensor in (result, *tensors)), default=1)
    if "upsample" in case.op.packet:  # Its coordinates are rounded, too.
        longest *= 32
    indices = max((tensor.numel() for tensor in tensors if tensor.dtype is torch.int64), default=0)
    shared = math.sqrt(math.prod(sizes[:2]) / result.numel())  # The inner dimension of a product.
    length = max(sizes[0] / result.numel(), shared, longest, indices)
    growth = math.sqrt(length) / 2 if case.op.sums_in_tree else length / 8 + math.sqrt(sizes[0]) / 4
    error = SINGLE * min(growth + WINOGRAD * case.op.is_convolution, MOST_GROWTH)
    if rounding > COARSE and not case.op.is_matmul:  # Only matrix products are sure to add up in float32.
        error += rounding * math.sqrt(length) / 2
    return error


def hidden_scale(wide: OpCall, result: Tensor) -> float:
    """The size of terms that cancel inside the kernel, as the 1 does in `1 + erf(x)` and in `log(1 + tiny)`."""
    op = wide.op
    if wide.op.is_elementwise:
        return 0.0
    if "_backward" not in op.packet:
        return float(op.is_pointwise or op.works_near_one or (op.packet.startswith("_foreach") and op.stem != "norm"))
    name = next((name for name in op.names if name.startswith("grad")), op.names[0])
    return sum(
        largest(incoming) * min(1.0, incoming.numel() / result.numel())
        for incoming in tensors_of(wide.values.get(name))
    )


def offset(wide: OpCall) -> float:
    """How many deviations a mean lies from zero. Kernels scale the input and the mean apart, and then subtract."""
    if not wide.op.standardises:
        return 0.0
    *_, mean, reciprocal = wide.reference()
    if mean is None or reciprocal is None or mean.shape != reciprocal.shape:
        return 0.0
    weight = wide.values.get("weight")
    return largest(mean * reciprocal) * (1.0 if weight is None else largest(weight))


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    if not tensor.numel() or not is_inexact(tensor.dtype):
        return 0.0
    return float(tensor.abs().nan_to_num_(0.0, 0.0, 0.0).max())
