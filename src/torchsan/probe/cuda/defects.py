"""CUDA kernels that are known upstream to give wrong results silently, and the calls that are exposed to each."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchsan.probe import bus, core
from torchsan.probe.code.scene import Scene
from torchsan.probe.guard import contained

ISSUES = "https://github.com/pytorch/pytorch/issues"
EFFICIENT_ATTENTION = "_scaled_dot_product_efficient_attention"
CUDNN_ATTENTION = "_scaled_dot_product_cudnn_attention"
WARP, BLOCK = 32, 128
UINT32 = 1 << 32
LEAST_EXPONENT = -88.7
"""The value below which `exp(-x)` overflows fp32."""
HOPPER = 9
MOST_READS = 20
Arguments = dict[str, Any]
"""A call's arguments, by their names in the operator's schema."""


@dataclass(frozen=True)
class Defect:
    name: str
    """What users call the operation."""
    operator: str
    effect: str
    condition: str
    is_met: Callable[[Arguments], bool]
    issue: int
    workaround: str
    fixed_in: str | None = None
    """The first release of torch known to be without it."""
    is_met_by_values: Callable[[Arguments], bool] | None = None
    """The rest of the condition, which makes a real GPU wait, and so is asked of the first few calls only."""

    @property
    def reads_values(self) -> bool:
        return self.is_met_by_values is not None

    @property
    def link(self) -> str:
        return f"{ISSUES}/{self.issue}"


@dataclass
class DefectExposed:
    defect: Defect
    scene: Scene = field(default_factory=Scene.here)


def _needs_gradient(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _has_last_label_in_another_warp(given: Arguments) -> bool:
    """Look at each row's last label, which is the one before its first -1."""
    labels = torch.atleast_2d(given["target"])
    counts = (labels >= 0).cumprod(1).sum(1, keepdim=True)
    last = labels.gather(1, (counts - 1).clamp(min=0))
    return bool(((counts > 0) & (last % BLOCK >= WARP)).any())


def _pads_channels_last(given: Arguments) -> bool:
    image = given["self"]
    is_channels_last = image.dim() == 4 and not image.is_contiguous() and image.stride(1) == 1
    return is_channels_last and any(given["padding"]) and _needs_gradient(image)


def _shares_keys_across_heads(given: Arguments) -> bool:
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_bias"))
    rows, block = query.size(-2), 2 * WARP if value.size(-1) <= BLOCK else WARP
    mask_differs = mask is not None and any(mask.stride(dim) and mask.size(dim) > 1 for dim in (-2, -3))
    return (
        (mask_differs or (given.get("is_causal", False) and key.size(-2) > rows))
        and key.size(1) > 1
        and key.stride(1) == value.stride(1) == 0
        and rows > 1
        and rows % block == 1
        and not _needs_gradient(query, key, value)
    )


def _has_huge_mask(given: Arguments) -> bool:
    return given["attn_bias"] is not None and given["query"].size(-2) * given["key"].size(-2) > UINT32


def _has_half_a_tile(given: Arguments) -> bool:
    query, key, value = given["query"], given["key"], given["value"]
    if given["attn_bias"] is None or key.size(-2) % BLOCK != BLOCK // 2 or not _needs_gradient(query, key, value):
        return False
    gpu = torch.cuda.get_device_properties(query.device)
    return bool(gpu.major == HOPPER or getattr(gpu, "stands_for_any", False))  # A virtual GPU may.


def _has_vanishing_row(given: Arguments) -> bool:
    """Look for a row whose masked scores are all out of range. They are made a tile at a time, to spare memory."""
    query, key, mask = (given[name].detach() for name in ("query", "key", "attn_bias"))
    keys = key.repeat_interleave(query.size(1) // key.size(1), 1).mT * (given.get("scale") or query.size(-1) ** -0.5)
    tiles = zip(query.split(BLOCK, -2), mask.expand(*query.shape[:-1], -1).split(BLOCK, -2), strict=True)
    scores = ((part @ keys).float() + (bias.log() if bias.dtype == torch.bool else bias) for part, bias in tiles)
    sums = torch.cat([tile.logsumexp(-1) for tile in scores], -1)
    return bool(((sums < LEAST_EXPONENT) & sums.isfinite()).any())


def _is_huge_range(given: Arguments) -> bool:
    step = given.get("step", 1)
    return bool(
        (given["steps"] if "steps" in given else step and (given["end"] - given.get("start", 0)) / step) > UINT32
    )


def _is_huge_scan(given: Arguments) -> bool:
    """Along the last dimension the offset is a signed integer."""
    values = given["self"]
    return bool(values.numel() > (UINT32 // 2 if given["dim"] in (-1, values.dim() - 1) else UINT32))


DEFECTS = [
    Defect(
        "multilabel_margin_loss",
        "multilabel_margin_loss_forward",
        effect="its backward kernel lacks a barrier, so the gradient of a row's last label can be overwritten",
        condition="a row's last label has `label % 128 >= 32`, and the scores need a gradient",
        is_met=lambda given: math.prod(given["self"].shape[-1:]) > WARP and _needs_gradient(given["self"]),
        is_met_by_values=_has_last_label_in_another_warp,
        issue=84202,
        workaround="compute this loss from elementwise operations, or on the cpu",
    ),
    Defect(
        "avg_pool2d",
        "avg_pool2d",
        effect="its backward kernel sends gradients to the wrong pixels",
        condition="the input is channels-last and needs a gradient, and there is padding",
        is_met=_pads_channels_last,
        issue=188344,
        workaround="pass `x.contiguous()`",
        fixed_in="2.14.0",
    ),
    Defect(
        "scaled_dot_product_attention",
        EFFICIENT_ATTENTION,
        effect="the memory-efficient kernel gives the last query the wrong row of the mask",
        condition="key and value are expanded over the heads, the mask differs by row or head, or is causal with "
        "more keys than queries, no gradient is needed, and the number of queries is one "
        "above a multiple of the kernel's block",
        is_met=_shares_keys_across_heads,
        issue=191937,
        workaround="make key and value contiguous",
        fixed_in="2.14.0",
    ),
    Defect(
        "scaled_dot_product_attention",
        EFFICIENT_ATTENTION,
        effect="the memory-efficient kernel's offset into the mask wraps around",
        condition="there is a mask, and queries times keys exceed 2**32",
        is_met=_has_huge_mask,
        issue=162588,
        workaround="split the queries",
        fixed_in="2.13.0",
    ),
    Defect(
        "scaled_dot_product_attention",
        CUDNN_ATTENTION,
        effect="on H100 and H200, cuDNN's backward kernel gives the query a NaN gradient",
        condition="there is a mask, the keys are 64 above a multiple of 128, and a row's scores are below -88.7",
        is_met=_has_half_a_tile,
        is_met_by_values=_has_vanishing_row,
        issue=196678,
        workaround="call `torch.backends.cuda.enable_cudnn_sdp(False)`",
    ),
    *(
        Defect(
            factory,
            factory,
            effect="the elements past 2**32 are left unwritten",
            condition="the range has more than 2**32 elements",
            is_met=_is_huge_range,
            issue=197673,
            workaround="build it in pieces",
        )
        for factory in ("arange", "range", "linspace", "logspace")
    ),
    *(
        Defect(
            scan,
            scan,
            effect="its offsets wrap around",
            condition="the input has more than 2**32 elements, or 2**31 for a scan along the last dimension",
            is_met=_is_huge_scan,
            issue=167086,
            workaround="split the input along another dimension",
        )
        for scan in ("cummax", "cummin")
    ),
]


class _Reads(Counter[Defect]):
    """How often each defect's condition has been asked of values."""


def defects_of(operator: str) -> list[Defect]:
    """List an operator's defects that the installed torch has."""
    release = torch.torch_version.TorchVersion(torch.__version__.partition("+")[0])
    return [d for d in DEFECTS if d.operator == operator and (d.fixed_in is None or release < d.fixed_in)]


@contained
def look_for(defects: list[Defect], given: Arguments) -> None:
    """Publish each of these defects that a call on a GPU is exposed to."""
    if any(isinstance(value, torch.Tensor) and value.is_nested for value in given.values()):
        return  # It has no sizes to ask for, and attention takes no mask with it.
    reads = core.of_episode(_Reads)
    for defect in defects:
        if reads[defect] >= MOST_READS or not defect.is_met(given):
            continue
        if defect.is_met_by_values is not None:
            if torch.cuda.is_current_stream_capturing():
                continue
            reads[defect] += 1
            if not defect.is_met_by_values(given):
                continue
        bus.publish(DefectExposed(defect))
