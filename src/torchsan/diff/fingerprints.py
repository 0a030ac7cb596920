"""A few numbers that stand for a widened tensor, whichever dtype and device it had."""

import ctypes
import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchsan.diff.cases import Case, tensors_of, wide_dtype, widened
from torchsan.diff.referee import flattened
from torchsan.recordings import Mark, MarkKind

HEAD_BYTES = 8192
ROW = 1024
SHADOWS = 2
SLACK = 1e-5


def digest(tensor: Tensor, seed: int = 0, *, whole: bool = True) -> int:
    """Equal for equal bits. The head is hashed, which sees order, and the rest is summed, which is much faster."""
    flat = flattened(tensor)
    if flat.stride(0) != 1 or flat.is_conj() or flat.is_neg():
        flat = flat.clone(memory_format=torch.contiguous_format)
    size = flat.nbytes
    head = size if size <= HEAD_BYTES or (whole and flat.element_size() != 8) else HEAD_BYTES
    rest = flat.view(torch.int64).sum().item() if whole and head < size else 0
    content = ctypes.string_at(flat.data_ptr(), head) if head else b""
    return zlib.crc32(content, hash((seed, rest, *tensor.shape)) & 0xFFFFFFFF)


def digest_of_all(tensors: Iterable[Tensor], seed: int = 0) -> int:
    for tensor in tensors:
        seed = digest(tensor, seed)
    return seed


def digest_of_inputs(wide: Case) -> int:
    plain: list[Any] = []
    seed, table = 0, wide.large_table
    for name, value in wide.values.items():
        tensors = tensors_of(value)
        if not tensors:
            plain.append(None if isinstance(value, torch.Generator) else value)
        for tensor in tensors:
            # Transposed tensors share their memory's order, so the strides count too.
            plain += wide_dtype(tensor.dtype), tensor.shape, tensor.is_contiguous() or tensor.stride()
            if name not in wide.op.unread:
                seed = digest(tensor, seed, whole=name != table)
    return zlib.crc32(repr(plain).encode(), seed)


def total_and_slack(references: list[Tensor]) -> tuple[float | None, float]:
    """A sum that shows a change in one element of a float64 result, and how far rounding may move it."""
    floats = [flattened(tensor) for tensor in references if tensor.is_floating_point()]
    if not floats:
        return (float(digest(references[0].contiguous())) if references and not references[0].is_complex() else None), 0.0
    total = sum(flat.sum().item() for flat in floats)
    norm = math.sqrt(sum(flat.dot(flat).item() for flat in floats))
    return (total, float(f"{SLACK * norm + 1e-9:.1e}")) if math.isfinite(total + norm) else (None, 0.0)


def mark(kind: MarkKind, place: int, tensor: Tensor) -> Mark:
    wide = widened(tensor).resolve_conj()
    flat = (torch.view_as_real(wide) if wide.is_complex() else wide).double().contiguous().view(-1)
    norm = math.sqrt(flat.dot(flat).item())
    finite = flat if math.isfinite(norm) else flat.nan_to_num(0.0, 0.0, 0.0).clamp_(-1e30, 1e30)
    whole_rows, rest = divmod(len(flat), ROW)
    shadows = finite[len(flat) - rest :] @ _directions(ROW)[:rest]
    if whole_rows:
        rows = finite[: len(flat) - rest].view(whole_rows, ROW) @ _directions(ROW)
        shadows += (rows * _directions(whole_rows)).sum(0)
    return Mark(kind, place, list(tensor.shape), digest(flat), math.sqrt(finite.dot(finite).item()), shadows.tolist())


@functools.lru_cache(maxsize=64)
def _directions(length: int) -> Tensor:
    """Like noise of unit variance, but from a formula, so that every torch has the same."""
    steps = torch.arange(1, length * SHADOWS + 1, dtype=torch.float64)
    return (steps * steps % 65521).sin().mul(math.sqrt(2)).view(length, SHADOWS)
