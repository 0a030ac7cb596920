"""Divide the samples by the keys of `keep_rates` or `proportions`, and work out how many of each to draw."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch

Shares = Mapping[Any, float]
"""By class, or by predicate."""

TOLERANCE = 1e-6


@dataclass(frozen=True)
class Strata:
    members: tuple[torch.Tensor, ...]
    """The samples of each key, and last those of none."""
    quotas: list[int]

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        def shuffled(samples: torch.Tensor, count: int) -> torch.Tensor:
            return samples[torch.randperm(len(samples), generator=generator, device="cpu")[:count]]

        return shuffled(torch.cat(list(map(shuffled, self.members, self.quotas))), sum(self.quotas))

    def digest(self) -> int:
        """Return a digest that a float can hold, and that is the same in every process."""
        sums = [(len(samples), int(samples.sum()), int(samples.square().sum())) for samples in self.members]
        return hash((*sums, *self.quotas)) % 2**48


def stratify(labels: Any, keep_rates: Shares | None, proportions: Shares | None) -> Strata:
    if (keep_rates is None) == (proportions is None):
        raise ValueError("pass either `keep_rates` or `proportions`")
    name, shares = ("keep_rates", keep_rates) if proportions is None else ("proportions", proportions)
    if not isinstance(shares, Mapping):
        raise ValueError(f"`{name}` must be a dict whose keys are classes or predicates, such as `{{0: 0.25}}`")
    for key, share in shares.items():
        if not (isinstance(share, SupportsFloat) and 0 <= float(share) <= 1):
            raise ValueError(f"`{name}` must lie between 0 and 1, but that of {_named(key)} is {share!r}")
    if isinstance(labels, Mapping | Set | str) or not hasattr(labels, "__len__"):
        raise ValueError(
            f"`labels` must list one label per sample, in the dataset's order, but is a `{type(labels).__name__}`; "
            "of a dict, pass the column of labels, or `[labels[index] for index in range(len(dataset))]`"
        )
    if not len(labels):
        raise ValueError("there are no labels, and so no samples")
    strata = _first_match(labels, list(shares))
    sizes = strata.bincount(minlength=len(shares) + 1).tolist()
    for key, size in zip(shares, sizes, strict=False):
        if not size:
            raise ValueError(f"`{name}` names {_named(key)}, but no sample belongs to it")
    values = [float(share) for share in shares.values()]
    rates = [*values, 1.0] if proportions is None else _rates_for(values, sizes)
    quotas = [round(rate * size) for rate, size in zip(rates, sizes, strict=True)]
    if not any(quotas):
        raise ValueError(f"these `{name}` keep none of the {len(labels)} samples")
    return Strata(strata.argsort(stable=True).split(sizes), quotas)


def _rates_for(proportions: list[float], sizes: list[int]) -> list[float]:
    """The largest draw that repeats no sample."""
    total, unnamed = math.fsum(proportions), sizes[-1]
    if total > 1 + TOLERANCE or (total < 1 - TOLERANCE and not unnamed):
        raise ValueError(f"`proportions` must add up to 1, not {total:g}")
    if total >= 1 - TOLERANCE and unnamed:
        raise ValueError(f"`proportions` leave nothing for {unnamed} other samples; to drop a class, give it 0")
    demands = [share / size if size else 0 for share, size in zip([*proportions, 1 - total], sizes, strict=True)]
    scarcest = max(demands)
    return [demand / scarcest for demand in demands]


def _first_match(labels: Any, keys: list[Any]) -> torch.Tensor:
    """For each sample, the position of the first key that it matches, or else the number of keys."""
    if hasattr(labels, "__array__") and not isinstance(labels, torch.Tensor):
        labels = labels.__array__().copy()  # By position: torch would read a pandas column by its index.
    try:
        labels = torch.as_tensor(labels, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        labels = list(labels)  # Names, or rows of unequal length.
    classes = {_plain(key): position for position, key in enumerate(keys) if not callable(key)}
    strata = _look_up(labels, classes, len(keys)) if classes else torch.full([len(labels)], len(keys), device="cpu")
    for position, key in enumerate(keys):
        if callable(key):
            strata[_matches(key, labels) & (strata > position)] = position
    return strata


def _look_up(labels: torch.Tensor | Sequence[Any], classes: dict[Hashable, int], default: int) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor):
        try:
            return torch.tensor([classes.get(_plain(label), default) for label in labels], device="cpu")
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"the labels are not one class per sample ({error}); use predicates as keys") from error
    if labels.numel() != len(labels):
        raise ValueError(f"labels of shape {list(labels.shape)} are not one class per sample; use predicates as keys")
    distinct, inverse = labels.flatten().unique(return_inverse=True)
    table = _look_up(distinct.tolist(), classes, default)
    return table.index_select(0, inverse)


def _matches(predicate: Callable[[Any], Any], labels: torch.Tensor | Sequence[Any]) -> torch.Tensor:
    usage = f"{_named(predicate)} is given all {len(labels)} labels at once, and must return one bool for each"
    try:
        mask = torch.as_tensor(predicate(labels), device="cpu")
    except Exception as error:
        raise ValueError(f"{usage}, but it raised {error!r}") from error
    if mask.dtype != torch.bool or mask.shape != (len(labels),):
        raise ValueError(f"{usage}, but it returned {mask.dtype} of shape {list(mask.shape)}")
    return mask


def _plain(key: Hashable) -> Hashable:
    """Turn a key into plain Python values, since a tensor hashes by identity."""
    return key.item() if isinstance(key, torch.Tensor) else key


def _named(key: Any) -> str:
    return f"the predicate `{getattr(key, '__name__', key)}`" if callable(key) else f"class {_plain(key)!r}"
