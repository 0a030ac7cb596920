"""Read values from the device for all observers at once, so that a real GPU is waited for once in a step."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.internals import TensorBase, no_torch_function
from torchsan.compat.modes import dispatch_mode_count
from torchsan.probe import bus, core
from torchsan.probe.events.faults import is_gpu_lost
from torchsan.probe.events.loop import BeforeUpdate
from torchsan.probe.events.program import Uncaught
from torchsan.probe.loop.progress import is_hidden

Receiver = Callable[[list[float]], object]


class Readings:
    """Collects device values, and reads them before the next update or when an observer cannot wait."""

    def __init__(self) -> None:
        self._pending: list[tuple[Sequence[Tensor], Receiver]] = []
        self._has_stopped = False

    def hand_in(self, vectors: Sequence[Tensor], receiver: Receiver) -> None:
        """Queue floating-point vectors for the next reading, which gives the receiver their elements in order."""
        if not self._has_stopped:
            self._pending.append((vectors, receiver))

    def __len__(self) -> int:
        return len(self._pending)

    def can_read(self) -> bool:
        """Whether the device may be used now: not in a capture, once it is lost, or in a dispatch mode's sight."""
        return not (self._has_stopped or dispatch_mode_count() or is_hidden())

    def stop(self) -> None:
        self._has_stopped, self._pending = True, []

    @bus.on(Uncaught)
    def on_uncaught(self, uncaught: Uncaught) -> None:
        if is_gpu_lost(uncaught.error) and not core.current.options.virtual_gpus:
            self.stop()

    @bus.on(BeforeUpdate)
    def read(self, _: object = None) -> None:
        if self._pending and self.can_read() and not bus.is_muted():
            pending, self._pending = self._pending, []
            with no_torch_function():
                values = iter(read_now([vector for vectors, _ in pending for vector in vectors]))
                for vectors, receiver in pending:
                    receiver(list(itertools.islice(values, sum(map(Tensor.numel, vectors)))))


def read_now(vectors: Sequence[Tensor]) -> list[float]:
    """The elements of the vectors, in order, after one wait for each device."""
    with no_torch_function():
        if len(vectors) == 1:
            return vectors[0].tolist()
    with no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        devices = list(map(TensorBase.get_device, vectors))
        values = {
            device: iter(
                torch.cat([vector for vector, at in zip(vectors, devices, strict=True) if at == device]).tolist()
            )
            for device in set(devices)
        }
        return [
            next(values[device]) for vector, device in zip(vectors, devices, strict=True) for _ in range(len(vector))
        ]
