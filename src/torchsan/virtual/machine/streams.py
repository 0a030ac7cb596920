"""Streams and events. All work is synchronous, so a wait only tells the listeners of the order that it gives."""

import functools
import threading
import time
from typing import Any, Self

import torch

from torchsan.compat.dispatcher import C
from torchsan.probe import bus
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import (
    DeviceWaited,
    EventRecorded,
    EventWaited,
    StreamCreated,
    StreamId,
    StreamSelected,
    StreamWaited,
)
from torchsan.probe.patches import Patches
from torchsan.virtual.machine.devices import Device, Machine, device_at, make_device, resolve
from torchsan.virtual.machine.thread_state import state

CUDA_DEVICE_TYPE = 1
POOL = 32
"""torch hands out this many streams, and then the same ones again."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current: dict[Device, CudaStream | Stream] = {}
        self.outer: list[tuple[int, Stream]] = []


_thread = _Thread()


def _device(device: Any) -> Device:
    index = resolve("cuda" if device is None else device)
    return make_device(device) if index is None else device_at(index)


def publish(kind: type, *details: Any) -> None:
    """Make and publish an event of this class, if anything listens."""
    if bus.is_heard(kind):
        bus.publish(kind(*details))


def id_of(stream: "Stream") -> StreamId:
    return StreamId(stream.device_index, stream.stream_id)


def current_id(index: int) -> StreamId:
    """Identify this thread's stream on a GPU, without starting CUDA."""
    stream = _thread.current.get(device_at(index))
    return StreamId(index, stream.stream_id if stream else 0)


class Event:
    __module__ = "torch"

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **options: bool) -> None:
        self.device: Device | None = None
        self.has_timing = enable_timing
        self.recorded_at: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self.device, self.recorded_at = stream.device, time.perf_counter()
        publish(EventRecorded, self, id_of(stream))

    def wait(self, stream: "Stream | None" = None) -> None:
        publish(EventWaited, self, id_of(stream) if stream else current_id(state.current))

    def synchronize(self) -> None:
        publish(EventWaited, self, None)

    def query(self) -> bool:
        self.synchronize()  # The script may rely on the answer as on a wait.
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self.has_timing and end_event.has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.recorded_at is None or end_event.recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event.recorded_at - self.recorded_at) * 1000


class CudaEvent(Event):
    __module__ = "torch.cuda"

    def __init__(self, enable_timing: bool = False, *args: bool, **options: bool) -> None:
        super().__init__(enable_timing=enable_timing)


class Stream:
    __module__ = "torch"
    device_type = CUDA_DEVICE_TYPE

    def __init__(self, device: Any = None, priority: int = 0, **identity: int) -> None:
        self.device = _device(identity.get("device_index", device))
        self.device_index = self.device.index
        self.priority = priority
        machine = of_probe(Machine)
        machine.streams_made += "stream_id" not in identity
        number = identity.get("stream_id", (machine.streams_made - 1) % POOL + 1)
        self.stream_id = self.cuda_stream = self.native_handle = number
        if "stream_id" not in identity:
            publish(StreamCreated, id_of(self))

    def wait_event(self, event: Event) -> None:
        publish(EventWaited, event, id_of(self))

    def wait_stream(self, stream: "Stream") -> None:
        publish(StreamWaited, id_of(stream), id_of(self))

    def synchronize(self) -> None:
        publish(StreamWaited, id_of(self), None)

    def query(self) -> bool:
        self.synchronize()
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
    """Select a stream and, as on CUDA, its device."""
    if stream is not None and stream.device.type == "cuda":
        _thread.current[stream.device], state.current = stream, stream.device.index
        publish(StreamSelected, id_of(stream))


def _set_stream_by_id(stream_id: int, device_index: int, device_type: int) -> None:
    set_stream(CudaStream(device_index, stream_id=stream_id))


def install(patches: Patches) -> None:
    patches.on_undo(_thread.current.clear)
    patches.set(torch, Stream=Stream, Event=Event)
    for module in torch.cuda, torch.cuda.streams:
        patches.set(module, Stream=CudaStream, Event=CudaEvent)
    patches.set(torch.cuda, current_stream=current_stream, default_stream=default_stream, set_stream=set_stream)
    patches.set(C, _accelerator_getStream=current_stream, _accelerator_setStream=set_stream)
    patches.add(
        C,
        _cuda_synchronize=lambda: publish(DeviceWaited, state.current),
        _accelerator_synchronizeDevice=lambda index: publish(DeviceWaited, index),
        _cuda_setStream=_set_stream_by_id,
        _cuda_getCurrentRawStream=lambda index: current_stream(index).cuda_stream,
    )
