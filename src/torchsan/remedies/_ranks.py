"""Talk to the other ranks, on any backend, so that one rank's mistake is an error on all."""

from dataclasses import dataclass
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class Ranks:
    """A process group, looked up at each use. Without one, this process is the only rank."""

    group: "dist.ProcessGroup | None" = None
    near: torch.device | None = None
    """A device that this rank is known to use."""

    @property
    def count(self) -> int:
        return dist.get_world_size(self.group) if is_distributed() else 1

    @property
    def own(self) -> int:
        return dist.get_rank(self.group) if is_distributed() else 0

    def gather(self, values: list[float]) -> list[list[float]]:
        if self.count == 1:
            return [values]
        own = torch.tensor(values, dtype=torch.float64, device=self._device())
        rows = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(rows, own, self.group)
        return torch.stack(rows).tolist()

    def copy_from(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        if self.count == 1:
            return tensor
        copy = tensor.to(self._device(), copy=True).contiguous()
        dist.broadcast(copy, group=self.group, group_src=rank)
        return copy

    def _device(self) -> torch.device:
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(self.group).split(",")]
        if "cpu" in kinds:
            return torch.device("cpu")
        bound: torch.device | None = getattr(self.group or dist.group.WORLD, "bound_device_id", None)
        known = (device for device in (self.near, bound) if device is not None and device.type in kinds)
        return next(known, torch.device(kinds[0]))


class Exchange:
    """A block that all ranks leave together: each with what all have shared, or each with the same `ValueError`."""

    def __init__(self, ranks: Ranks, *names: str) -> None:
        self._ranks = ranks
        self._own = dict.fromkeys(names, 0.0)
        self._shared: dict[str, tuple[float, ...]] = {}

    def share(self, **values: float) -> None:
        self._own.update(values)

    def __getitem__(self, name: str) -> tuple[float, ...]:
        """Return what each rank has shared, in the order of the ranks."""
        return self._shared[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Exception):
            return
        message = b"" if error is None else (str(error) or repr(error)).encode(errors="replace")
        lengths, *columns = zip(*self._ranks.gather([len(message), *self._own.values()]), strict=True)
        self._shared = dict(zip(self._own, columns, strict=True))
        culprit = next((rank for rank, length in enumerate(lengths) if length), None)
        if culprit is None or (self._ranks.count == 1 and isinstance(error, ValueError)):
            return
        length = int(lengths[culprit])
        own = torch.tensor(list(message[:length].ljust(length)), dtype=torch.uint8, device="cpu")
        text = bytes(self._ranks.copy_from(culprit, own).tolist()).decode()
        raise ValueError(f"on rank {culprit}: {text}" if self._ranks.count > 1 else text) from error
