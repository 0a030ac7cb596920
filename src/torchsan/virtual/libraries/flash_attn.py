"""Stands in for the package `flash_attn`: its main functions, computed by SDPA. The names are its own."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsan.probe import bus
from torchsan.probe.events.program import StoodIn
from torchsan.virtual.ops.arithmetic import HALF
from torchsan.virtual.unsupported import needs_real_gpu

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "pad_input",
    "unpad_input",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """Tensors are (batch, position, head, feature). Masks are aligned at the last query and the last key."""
    bus.publish(StoodIn("flash-attn", "`scaled_dot_product_attention`"))
    if return_attn_probs:
        needs_real_gpu("virtual GPUs cannot emulate flash-attn's `return_attn_probs`")
    if not (q.is_cuda and k.is_cuda and v.is_cuda):
        raise RuntimeError("flash-attn takes GPU tensors only")
    if torch.cuda.get_device_capability(q.device) < (8, 0):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if q.dtype not in HALF:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    queries, keys = q.size(1), k.size(1)
    left, right = window_size[0], 0 if causal else window_size[1]
    scale = q.size(-1) ** -0.5 if softmax_scale is None else softmax_scale
    q, k, v = (tensor.repeat_interleave(q.size(2) // tensor.size(2), 2).transpose(1, 2) for tensor in (q, k, v))
    is_plain = left < 0 and (right < 0 or (right == 0 and queries == keys)) and not softcap and alibi_slopes is None
    # Muted: the call is not the script's, and is exposed to none of SDPA's defects.
    with torch.autocast("cuda", enabled=False), bus.muted():
        if is_plain:
            return F.scaled_dot_product_attention(q, k, v, None, dropout_p, right == 0, scale=scale).transpose(1, 2)
        ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
        bias = torch.zeros(queries, keys, device=q.device)
        if softcap:
            bias, scale = softcap * (q.float() @ k.float().mT * (scale / softcap)).tanh(), 0.0
        if alibi_slopes is not None:
            bias = bias - alibi_slopes[..., None, None] * ahead.abs()
        is_hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        bias = bias.masked_fill(is_hidden, -torch.inf)
        output = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias, dropout_p, scale=scale)
        return output.to(q.dtype).transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """Tensors are (position, head, feature), with one sequence after another."""
    if block_table is not None:
        needs_real_gpu("virtual GPUs cannot emulate flash-attn's paged attention")
    for name, offsets in ("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k):
        if offsets.dtype != torch.int32:
            raise RuntimeError(f"{name} must have dtype int32")
    spans = (itertools.starmap(slice, itertools.pairwise(ends.tolist())) for ends in (cu_seqlens_q, cu_seqlens_k))
    outputs = []
    for row, (asking, asked) in enumerate(zip(*spans, strict=True)):
        slopes = alibi_slopes[row] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        options = dropout_p, softmax_scale, causal, window_size, softcap, slopes, deterministic, return_attn_probs
        outputs.append(flash_attn_func(q[None, asking], k[None, asked], v[None, asked], *options)[0])
    return torch.cat(outputs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Tensor:
    needs_real_gpu("virtual GPUs cannot emulate `flash_attn_with_kvcache`")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    kept = attention_mask.flatten().nonzero().flatten()
    ends = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[kept], kept, ends, int(lengths.max()), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    rows = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return rows.index_put((indices,), hidden_states).view(batch, seqlen, *rows.shape[1:])
