"""Look at tensors' values without the script, its modes or the virtual GPUs noticing."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.internals import (
    StorageBase,
    TensorBase,
    contents_of,
    flatten_all,
    foreach_norm,
    local_shard,
    no_torch_function,
    parts_of,
)
from torchsan.probe.events.faults import is_gpu_lost
from torchsan.probe.loop.readings import read_now
from torchsan.probe.tensors.origins import PLAIN_TYPES, storage_of
from torchsan.probe.values import MOST_AT_ONCE, blocks_of, by_blocks

WIDENED = {torch.float16: torch.float32}
"""The dtypes in which a norm would overflow. CUDA widens as it reads, but the CPU makes a copy."""
MEASURED = {*WIDENED, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}
LEAST_POOLED, MOST_POOLED_ELEMENTS = 8, 1 << 17

_dtype_of = TensorBase.dtype.__get__


class Extent(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    low: float = math.nan
    high: float = math.nan
    """The range of the finite elements."""
    has_nan: bool = False
    infinities: tuple[float, ...] = ()

    @property
    def is_finite(self) -> bool:
        return not self.has_nan and not self.infinities

    @property
    def magnitude(self) -> float:
        return 0.0 if math.isnan(self.low) else max(-self.low, self.high)


class Pool(NamedTuple):
    """A copy of the values of several tensors in a row, which share one norm unless that is non-finite."""

    start: int
    flat: Tensor
    sizes: list[int]


class Norms(NamedTuple):
    """Norms that are still on their devices."""

    vectors: list[Tensor]
    positions: Sequence[int] | None
    """For each norm, the position of its tensor. None if they are in order."""
    total: int
    pool: Pool | None = None

    def arrange(self, values: list[float]) -> list[float]:
        """Return a norm for each tensor, in order, with 0 for what could not be measured."""
        if self.positions is not None:
            known = dict(zip(self.positions, values, strict=True))
            values = [known.get(position, 0.0) for position in range(self.total)]
        if self.pool is not None:
            start, flat, sizes = self.pool
            shares = [values[start], *[0.0] * (len(sizes) - 1)] if math.isfinite(values[start]) else _apart(flat, sizes)
            values = [*values[:start], *shares, *values[start + 1 :]]
        return values


def start_norms(tensors: Sequence[Tensor], pooled: slice | None = None) -> Norms:
    """Compute the norms with one kernel for each device and dtype, and no wait. This follows every backward.

    If the `pooled` tensors are many and small, the first gets the norm of all, which costs a third as much.
    """
    tensors, pool = list(tensors), None
    with no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        try:
            if not (are_bare := set(map(type, tensors)) == {Tensor}):
                tensors = list(map(local_shard, tensors))
            if are_bare or (PLAIN_TYPES.issuperset(map(type, tensors)) and _have_memory(tensors)):
                with dispatcher.below_autograd():
                    sizes = list(map(TensorBase.numel, tensors[pooled])) if pooled else []
                    if pooled and len(sizes) >= LEAST_POOLED and sum(sizes) <= MOST_POOLED_ELEMENTS:
                        pool = Pool(pooled.start, flatten_all(tensors[pooled]), sizes)
                        tensors[pooled] = [pool.flat]
                    if set(map(_dtype_of, tensors)) == {torch.float32}:
                        return Norms([torch.stack(foreach_norm(tensors))], None, len(tensors), pool)
        except RuntimeError as error:  # They are sparse, or on several devices.
            if is_gpu_lost(error):
                raise
        groups: dict[tuple[torch.dtype, int], dict[int, Tensor]] = {}
        for position, tensor in enumerate(tensors):
            if (values := _values(tensor)) is not None:
                groups.setdefault((values.dtype, TensorBase.get_device(values)), {})[position] = values.detach()
        vectors = [_norms_of_alike(list(group.values())) for group in groups.values()]
    return Norms(vectors, [position for group in groups.values() for position in group], len(tensors), pool)


def _have_memory(tensors: list[Tensor]) -> bool:
    """Whether none is on the meta device, or is a weight that FSDP has emptied."""
    return all(map(StorageBase.data_ptr, map(TensorBase.untyped_storage, tensors)))


def _norms_of_alike(tensors: list[Tensor]) -> Tensor:
    wide = WIDENED.get(tensors[0].dtype)
    if wide and TensorBase.get_device(tensors[0]) < 0 and max(map(TensorBase.numel, tensors)) > MOST_AT_ONCE:
        norm = functools.partial(torch.linalg.vector_norm, dtype=wide)
        return torch.stack([norm(by_blocks(norm, each) if each.numel() else each) for each in tensors])
    return torch.stack(foreach_norm(tensors, 2, dtype=wide))


def _apart(flat: Tensor, sizes: list[int]) -> list[float]:
    with no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        return norms(flat.split(sizes))


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """Return the norm of each tensor. This waits for a real GPU."""
    started = start_norms(tensors)
    return started.arrange(read_now(started.vectors))


def non_finite(tensors: Sequence[Tensor], their_norms: Sequence[float] | None = None) -> list[Tensor]:
    """Return the tensors that hold NaN or Inf. An infinite norm proves nothing, as it may have overflowed."""
    measured = zip(tensors, norms(tensors) if their_norms is None else their_norms, strict=True)
    return [tensor for tensor, norm in measured if not math.isfinite(norm) and not is_finite(tensor)]


def is_finite(tensor: Tensor) -> bool:
    with no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        return (values := _real_values(tensor)) is None or all(map(math.isfinite, _ends(values)))


def extent_of(tensor: Tensor) -> Extent:
    with no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        extent = Extent(tensor.dtype, () if tensor.is_nested else tuple(tensor.shape))
        if (values := _real_values(tensor)) is None:
            return extent
        low, high = _ends(values)
        if math.isfinite(low) and math.isfinite(high):
            return extent._replace(low=low, high=high)
        ends: list[float] = []
        for part in (values[block] for block in blocks_of(values.shape)):
            is_good = part.isfinite()
            ends += (end for some in (part[is_good], part[part.isinf()], part[~is_good]) for end in _ends(some))
    finite = list(filter(math.isfinite, ends)) or [math.nan]
    infinities = tuple(end for end in (-math.inf, math.inf) if end in ends)
    return extent._replace(low=min(finite), high=max(finite), has_nan=any(map(math.isnan, ends)), infinities=infinities)


def bad_places(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """The index of the first non-finite element, and how many there are."""
    first: tuple[int, ...] = ()
    count = 0
    with no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        if (values := _values(tensor)) is None:
            return first, count
        for block in blocks_of(values.shape):
            places = values.detach()[block].isfinite().logical_not().nonzero()
            if len(places) and not count:
                first = tuple(side.start + at for side, at in zip(block, places[0].tolist(), strict=True))
            count += len(places)
    return first, count


def _ends(values: Tensor) -> list[float]:
    """The lowest and the highest element, if there is one. `aminmax` would copy what is not contiguous."""
    if not values.numel():
        return []
    return [end.item() for end in (values.aminmax() if values.is_contiguous() else (values.amin(), values.amax()))]


def _real_values(tensor: Tensor) -> Tensor | None:
    if (values := _values(tensor)) is None or not values.numel():
        return None
    return values.detach().abs() if values.is_complex() else values.detach()


def _values(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds a sparse or sharded one's values."""
    if tensor.dtype not in MEASURED or tensor.is_meta:
        return None
    storage = storage_of(tensor)
    if storage is not None and not tensor.is_nested:
        return tensor if storage.nbytes() else None  # FSDP frees the memory of what it has resharded.
    if tensor.is_nested and type(tensor) in PLAIN_TYPES:
        return tensor.values()
    parts = contents_of(tensor) or parts_of(tensor)
    return _values(parts[0]) if parts else None


def start_norm(value: object) -> Tensor | None:
    """Return a plain tensor's norm as a vector of one element, without waiting for the GPU."""
    if type(value) is not Tensor or storage_of(value) is None or _values(value) is not value:
        return None
    with dispatcher.excluded(dispatcher.INNER):
        is_measurable = value.numel() and not value.is_complex()
        return _norms_of_alike([value.detach()]) if is_measurable else None
