"""Streams and events. All work is synchronous, so there is never anything to wait for, and no race to see."""

import functools
import threading
import time
from typing import Any, Self

import torch

from torchsan.probe.core import of_probe
from torchsan.probe.patches import Patches
from torchsan.virtual.machine.devices import Device, Machine, device_at, make_device, resolve
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.stand_ins import nothing

CUDA_DEVICE_TYPE = 1


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[Device, CudaStream | Stream] = {}
        self.outer: list[tuple[int, Stream]] = []


_thread = _Thread()


def _device(device: Any) -> Device:
    index = resolve("cuda" if device is None else device)
    return make_device(device) if index is None else device_at(index)


class Event:
    __module__ = "torch"
    wait = synchronize = nothing

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **options: bool) -> None:
        self.device: Device | None = None
        self._has_timing = enable_timing
        self._time: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.device, self._time = (stream or current_stream()).device, time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._has_timing and end_event._has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


class CudaEvent(Event):
    __module__ = "torch.cuda"

    def __init__(self, enable_timing: bool = False, *args: bool, **options: bool) -> None:
        super().__init__(enable_timing=enable_timing)


class Stream:
    __module__ = "torch"
    wait_event = wait_stream = synchronize = nothing
    device_type = CUDA_DEVICE_TYPE

    def __init__(self, device: Any = None, priority: int = 0, **identity: int) -> None:
        self.device = _device(identity.get("device_index", device))
        self.device_index = self.device.index
        self.priority = priority
        machine = of_probe(Machine)
        machine.streams_made += "stream_id" not in identity
        self.stream_id = self.cuda_stream = self.native_handle = identity.get("stream_id", machine.streams_made)

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        event = event or CudaEvent()
        event.record(self)
        return event

    def __enter__(self) -> Self:
        _thread.outer.append((state.current, current_stream(self.device)))
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        device, stream = _thread.outer.pop()
        set_stream(stream)
        state.current = device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __hash__(self) -> int:
        return hash((self.device, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class CudaStream(Stream):
    __module__ = "torch.cuda"

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


def default_stream(device: Any = None) -> Stream:
    return _default_stream_on(_device(device))


@functools.cache
def _default_stream_on(device: Device) -> Stream:
    return CudaStream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    return _thread.current.get(device := _device(device)) or _default_stream_on(device)


def set_stream(stream: Stream | None) -> None:
    """As on CUDA, it selects the stream's device too."""
    if stream is not None and stream.device.type == "cuda":
        _thread.current[stream.device], state.current = stream, stream.device.index


def _set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
    set_stream(CudaStream(device_index, stream_id=stream_id))


def install(patches: Patches) -> None:
    patches.on_undo(_thread.current.clear)
    patches.set(torch, Stream=Stream, Event=Event)
    for module in torch.cuda, torch.cuda.streams:
        patches.set(module, Stream=CudaStream, Event=CudaEvent)
    patches.set(torch.cuda, current_stream=current_stream, default_stream=default_stream, set_stream=set_stream)
    patches.set(torch._C, _accelerator_getStream=current_stream, _accelerator_setStream=set_stream)
    patches.set(
        torch._C,
        _cuda_setStream=_set_stream_by_id,
        _cuda_getCurrentRawStream=lambda index: current_stream(index).cuda_stream,
    )
