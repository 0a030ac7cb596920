"""Take rows out of a batch, however it is nested."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Integral, Number
from typing import Any

import torch

Column = torch.Tensor | list[Any] | tuple[Any, ...]
"""What has one entry per sample."""

STAND_IN_ROWS = 2
"""With one, `squeeze()` would drop the batch dimension."""


def mask_for(batch: object, keep: object) -> torch.Tensor:
    """One bool per sample, on the CPU."""
    sizes: set[int] = set()
    _map_columns(batch, lambda column: sizes.add(len(column)))
    if len(sizes) != 1:
        raise ValueError(
            f"each tensor and list in the batch must have one entry per sample, but their lengths are {sorted(sizes)}; "
            "stack a list of samples into one tensor, and leave what belongs to the whole batch out of `select`"
        )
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
    """Return harmless rows in place of none. Many models refuse an empty batch, and a skipped row may hold anything."""
    return _map_columns(batch, lambda column: _blank(column[:STAND_IN_ROWS]))


def _blank(value: Any) -> Any:
    """Make floats 0, and integers 0 or 1: a length must not be 0, and an index may have to be."""
    match value:
        case torch.Tensor() if value.is_floating_point() or value.is_complex():
            return value.clone().zero_()
        case torch.Tensor():
            return (value > 0).to(value.dtype)
        case Number():
            return type(value)(isinstance(value, Integral) and int(value) > 0)  # type: ignore[call-arg]
        case list() | tuple() | MutableMapping():
            return _map_parts(value, _blank)
    return value


def _map_columns(batch: Any, change: Callable[[Column], object], is_whole: bool = True) -> Any:
    match batch:
        case torch.Tensor():
            return change(batch) if batch.dim() else batch
        case None | str() | Number():
            return batch
        case list() | tuple() if _lists_samples(batch, is_whole):
            return change(batch)
        case list() | tuple() | MutableMapping():
            return _map_parts(batch, lambda part: _map_columns(part, change, is_whole=False))
    raise ValueError(f"a batch is a tensor, or tuples, lists and dicts of them, but it has a `{type(batch).__name__}`")


def _map_parts(whole: Any, change: Callable[[Any], object]) -> Any:
    if isinstance(whole, MutableMapping):
        changed = copy.copy(whole)
        changed.update({key: change(part) for key, part in whole.items()})
        return changed
    return getattr(whole, "_make", type(whole))(map(change, whole))  # A named tuple has `_make`.


def _lists_samples(entries: list[Any] | tuple[Any, ...], is_whole: bool) -> bool:
    """Whether each entry is a sample's, as in a list of labels, and not a field, as in `[x, y]`."""
    if type(entries) not in (list, tuple) or all(entry is None for entry in entries):
        return False
    if is_whole and any(isinstance(entry, list | tuple) for entry in entries):
        return False
    return not any(map(_may_be_collated, entries))


def _may_be_collated(value: Any) -> bool:
    """Whether a DataLoader may have collated the value. It makes a tensor of numbers, but a list of strings."""
    match value:
        case list() | tuple():
            return any(map(_may_be_collated, value)) or (bool(value) and all(isinstance(part, str) for part in value))
        case Mapping():
            return any(map(_may_be_collated, value.values()))
    return bool(getattr(value, "ndim", 0))
