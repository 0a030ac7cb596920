"""RMS norm as CUDA's one kernel, which keeps only its input. A CPU build takes it apart above autograd."""

from typing import Any

import torch
from torch import Tensor

from torchsan.compat.dispatcher import KeySet, Operator
from torchsan.virtual.hollow.storage import is_large
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops import composites, fused


class FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor | None, dims: int) -> Tensor:
        context.save_for_backward(values, weight, values.new_ones(values.shape[:-dims], dtype=torch.float32))
        return values.clone() if weight is None else values * weight

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        values, weight, _ = context.saved_tensors
        return gradient * values, None if weight is None else torch.ones_like(weight), None


def run(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    call = OperatorCall(operator, keys & composites.BELOW, args, kwargs)
    given = call.arguments()
    values, weight, shape = given["input"], given["weight"], tuple(given["normalized_shape"])
    is_usual = values.shape[-len(shape) :] == shape and (weight is None or weight.dtype == values.dtype)
    if is_usual and fused.can_fuse(values) and is_large(values.dtype, values.numel()):
        return FusedRmsNorm.apply(values, weight, len(shape))
    return call.run()
