"""Reduce tensors to a few numbers that can be compared whichever dtype and device they had."""

import ctypes
import functools
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchsan.compat.interception import is_inside_transform, is_plain_tensor
from torchsan.compat.internals import contents_of
from torchsan.diff.reference.op_call import OpCall, flattened, tensors_of, widened
from torchsan.recordings import CallPrint, Mark, MarkKind

COLUMNS = 509
"""A prime, so that values which change places seldom stay in their columns."""
ROW = 1024
SHADOWS, MANY_SHADOWS = 2, 8
TINY = 4
"""Up to this many values could be worked out from their norm and sums."""
CANCELLED = 1e-6
"""A smaller result may be what is left of terms that cancel, and then has no digit that every machine gets."""
JOINED = 1 << 15


def _condensed(tensor: Tensor, *, whole: bool = True) -> bytes:
    """Return bytes that are equal for equal bits. Summing a large tensor's rows is much faster than hashing it."""
    flat = flattened(tensor) if whole else tensor[(0,) * (tensor.dim() - 1)][:COLUMNS]
    if flat.stride(0) != 1 or flat.is_conj() or flat.is_neg():
        flat = flat.clone(memory_format=torch.contiguous_format)
    size = flat.nbytes
    rows = size // (8 * COLUMNS)
    if rows < 2 or flat.element_size() != 8:
        return ctypes.string_at(flat.data_ptr(), size) if size else b""
    sums = flat.view(torch.int64).as_strided((rows, COLUMNS), (COLUMNS, 1)).sum(0)
    summed = rows * 8 * COLUMNS
    return ctypes.string_at(sums.data_ptr(), 8 * COLUMNS) + ctypes.string_at(flat.data_ptr() + summed, size - summed)


def _number(parts: list[bytes]) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:6])


def rough_digest(*tensors: Tensor) -> int:
    """Return a digest of the values rounded to 8 bits, so that other rounding seldom changes it."""
    return _number([_condensed(_in_one([*_joined(tensors)]).add(0.0).to(torch.bfloat16))])


def digest_of_inputs(wide: OpCall, *more: Tensor) -> int:
    plain: list[Any] = []
    parts, table, unread = list(map(_condensed, more)), wide.large_table, wide.op.unread
    for name, value in wide.values.items():
        if not (tensors := tensors_of(value)) and name != "generator":
            plain.append(value)
        for tensor in tensors:
            # Transposed tensors share their memory's order, so the strides count too.
            plain += tensor.dtype, tensor.shape, tensor.is_contiguous() or tensor.stride()
            if name not in unread:
                parts.append(_condensed(tensor, whole=name != table))
    return _number([repr(plain).encode(), *parts])


def fingerprint(place: int, references: list[Tensor], inputs: int | None) -> CallPrint:
    floats = [flattened(tensor) for tensor in references if tensor.dtype is torch.float64]
    if floats:
        norm = math.sqrt(sum([flat.dot(flat).item() for flat in floats]))
        if math.isfinite(norm) and sum(map(len, floats)) <= TINY:
            return CallPrint(place, None, inputs, rough_digest(*(flat * (flat.abs() > CANCELLED) for flat in floats)))
        if math.isfinite(norm):
            return CallPrint(place, norm, inputs, None if inputs is None else sum(flat.sum().item() for flat in floats))
    elif references and not references[0].is_complex():
        return CallPrint(place, 0.0, inputs, _number([_condensed(references[0].contiguous())]))
    return CallPrint(place, None, inputs, None)


def mark(kind: MarkKind, place: int, position: int, tensors: Iterable[Tensor], count: int = SHADOWS) -> Mark:
    parts, size, squares, shadows = [], 0, 0.0, torch.zeros(count, dtype=torch.float64, device="cpu")
    for flat in _joined(tensors):
        parts.append(_condensed(flat))
        if not (square := flat.dot(flat).item()) < 1e200:
            flat = flat.nan_to_num(0.0, 0.0, 0.0).clamp_(-1e30, 1e30)
            square = flat.dot(flat).item()
        size, squares = size + len(flat), squares + square
        shadows += _shadows(flat, count)
    return Mark(kind, place, position, size, _number(parts), math.sqrt(squares), shadows.tolist())


def mark_of_data(kind: MarkKind, place: int, position: int, tensors: list[Tensor]) -> Mark:
    if 0 < (size := sum(tensor.numel() for tensor in tensors)) <= TINY:
        return Mark(kind, place, position, size, rough_digest(*tensors), 0.0, [])
    return mark(kind, place, position, tensors)


def readable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Keep the tensors whose values can be read. Of a sharded tensor, take this rank's part."""
    parts = (next(iter(contents_of(tensor)), tensor) for tensor in tensors if not is_lazy(tensor))
    return [] if is_inside_transform() else [part for part in parts if is_plain_tensor(part) and _has_memory(part)]


def _has_memory(tensor: Tensor) -> bool:
    """Whether the tensor's memory exists. FSDP frees that of parameters, which keep their shape."""
    return tensor.untyped_storage().nbytes() > 0


def _joined(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors' values as a few long rows of float64."""
    waiting, count = [], 0
    for tensor in tensors:
        wide = widened(tensor)
        waiting.append((torch.view_as_real(wide.resolve_conj()) if wide.is_complex() else wide).reshape(-1))
        if (count := count + tensor.numel()) >= JOINED:
            yield _in_one(waiting)
            waiting, count = [], 0
    if waiting:
        yield _in_one(waiting)


def _in_one(rows: list[Tensor]) -> Tensor:
    return (torch.cat(rows) if len(rows) > 1 else rows[0].contiguous()).double()


def _shadows(flat: Tensor, count: int) -> Tensor:
    rows, rest = divmod(len(flat), ROW)
    shadows = _directions(ROW, 0, count)[:, :rest] @ flat[rows * ROW :]
    if rows:
        columns = _directions(rows, ROW, count) @ flat[: rows * ROW].view(rows, ROW)
        shadows += columns.mul_(_directions(ROW, 0, count)).sum(1)
    return shadows


@functools.lru_cache(maxsize=64)
def _directions(length: int, skipped: int, count: int) -> Tensor:
    """Return pseudo-random rows of unit variance. They come from a formula, so every torch has the same."""
    steps = torch.arange(1, length * count + 1, dtype=torch.float64) + skipped * count + 1000
    return (steps * steps % 65521).sin().mul(math.sqrt(2)).view(count, length)
