"""SyncBatchNorm's five operators, which exist for CUDA only."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.dispatcher import CPU, KeySet, Registrations
from torchsan.probe.patches import Patches


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), _other_dims(x), correction=0)
    return mean, (var + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    var = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((var * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (var + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _per_channel(mean, x)) * _per_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    sum_dy = dy.sum(_other_dims(x), dtype=mean.dtype)
    sum_dy_xmu = (dy * (x - _per_channel(mean, x))).sum(_other_dims(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _per_channel(invstd.square() * sum_dy_xmu / total, x)
    dx = dy - _per_channel(sum_dy / total, x) - (x - _per_channel(mean, x)) * slope
    return (dx * _per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _kernel(function: Callable[..., Any], keys: KeySet, /, *args: Any) -> Any:
    return function(*args)


def install(patches: Patches, registrations: Registrations) -> None:
    for function in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    ):
        registrations.add(f"aten::{function.__name__}", CPU, functools.partial(_kernel, function))
