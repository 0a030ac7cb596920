"""Take rows out of a batch, however it is nested."""

import copy
from collections.abc import Callable, MutableMapping
from numbers import Number
from typing import Any

import torch

Column = torch.Tensor | list[str] | tuple[str, ...]
"""What has one entry per sample. A DataLoader collates strings into lists and tuples."""

STAND_IN_ROWS = 2
"""With one, `squeeze()` would drop the batch dimension."""


def mask_for(batch: object, keep: object) -> torch.Tensor:
    """One bool per sample, on the CPU."""
    sizes: set[int] = set()
    _map_columns(batch, lambda column: sizes.add(len(column)))
    if len(sizes) != 1:
        raise ValueError(f"the batch must hold tensors with one row per sample, but their lengths are {sorted(sizes)}")
    (size,) = sizes
    mask = torch.as_tensor(keep, device="cpu")
    if mask.dtype != torch.bool:
        raise ValueError(f"`keep` must hold bools, not {mask.dtype}")
    if mask.shape not in ((), (size,)):
        raise ValueError(f"`keep` has shape {list(mask.shape)}, but the batch has {size} samples")
    return mask.expand(size)


def kept_rows(batch: Any, mask: torch.Tensor) -> Any:
    rows = mask.nonzero().flatten()

    def take(column: Column) -> Column:
        return column[rows] if isinstance(column, torch.Tensor) else type(column)(column[row] for row in rows.tolist())

    return _map_columns(batch, take)


def stand_in(batch: Any) -> Any:
    """Harmless rows. Many models refuse an empty batch, and a skipped row may hold anything."""

    def blank(column: Column) -> Column:
        rows = column[:STAND_IN_ROWS]
        if not isinstance(rows, torch.Tensor):
            return rows
        if rows.is_floating_point() or rows.is_complex():
            return rows.clone().zero_()
        return (rows > 0).to(rows.dtype)  # A length must not be 0, and an index may have to be.

    return _map_columns(batch, blank)


def _map_columns(batch: Any, change: Callable[[Column], object]) -> Any:
    match batch:
        case torch.Tensor():
            return change(batch) if batch.dim() else batch
        case None | str() | Number():
            return batch
        case [str(), *_] if type(batch) in (list, tuple) and all(isinstance(entry, str) for entry in batch):
            return change(batch)
        case list() | tuple():
            rebuild = getattr(batch, "_make", type(batch))  # A named tuple has `_make`.
            return rebuild(_map_columns(part, change) for part in batch)
        case MutableMapping():
            changed = copy.copy(batch)
            changed.update({key: _map_columns(part, change) for key, part in batch.items()})
            return changed
    raise ValueError(f"a batch is a tensor, or tuples, lists and dicts of them, but it has a `{type(batch).__name__}`")
