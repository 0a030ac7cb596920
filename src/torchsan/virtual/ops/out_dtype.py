"""Matrix products with `out_dtype`, which exist for CUDA only."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.dispatcher import CPU, KeySet, Registrations
from torchsan.probe.patches import Patches


def _product(function: Callable[..., Tensor], keys: KeySet, /, *args: Any, **kwargs: Any) -> Tensor:
    *operands, out_dtype = args
    if not operands[-1].is_cuda:
        raise NotImplementedError(f"`{function.__name__}` takes `out_dtype` on CUDA only")
    wide = torch.promote_types(operands[-1].dtype, torch.float32)
    return function(*(operand.to(wide) for operand in operands), **kwargs).to(out_dtype)


def _product_into(function: Callable[..., Tensor], keys: KeySet, /, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = _product(function, keys, *args, **kwargs)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def install(patches: Patches, registrations: Registrations) -> None:
    for function in torch.mm, torch.bmm, torch.addmm, torch.baddbmm:
        for overload, kernel in ("dtype", _product), ("dtype_out", _product_into):
            registrations.override(f"aten::{function.__name__}.{overload}", CPU, functools.partial(kernel, function))
