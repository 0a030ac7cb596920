"""What a tensor says about where it is, and what it refuses because of that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.internals import TensorBase, no_torch_function
from torchsan.probe.code.frames import user_stack
from torchsan.probe.events.faults import NeedsCpu, NumpyOfGpu, refuse
from torchsan.probe.events.gpu import StreamRecorded
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU, How, Origin, origin_of, stamp
from torchsan.virtual.api import factories
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.devices import HOST, Device, device_at, resolve
from torchsan.virtual.machine.thread_state import placed
from torchsan.virtual.operands import index_of
from torchsan.virtual.stand_ins import Getter


def _device(self: Tensor) -> Any:
    origin = origin_of(self)
    if origin.device != CPU and not self.is_meta:
        return device_at(origin.device)
    device = TensorBase.device.__get__(self)
    if origin.stack and not isinstance(self, torch.nn.Parameter):
        factories.remember_answer(device, origin)
    return device


def _numpy(self: Tensor, *, force: bool = False) -> Any:
    if origin_of(self).place >= 0 and not force and not self.is_meta:
        message = (
            f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() to copy "
            "the tensor to host memory first."
        )
        refuse(NumpyOfGpu(TypeError(message), self))
        force = True
    return TensorBase.numpy(self.cpu() if force else self, force=force)


def _pin_memory(self: Tensor, device: Any = None) -> Tensor:
    origin = origin_of(self)
    if origin.place >= 0:
        error = RuntimeError(f"cannot pin '{self.type()}' only dense CPU tensors can be pinned")
        refuse(NeedsCpu(error, "memory to be pinned", self, is_pinning=True))
        return self
    return self if origin.is_pinned else placed(origin.but(is_pinned=True), self.clone)


def _apply(self: Tensor, function: Callable[[Any], Any]) -> Any:
    if origin_of(self).place >= 0:
        refuse(NeedsCpu(TypeError("apply_ is only implemented on CPU tensors"), "the operand of `apply_`", self))
    return TensorBase.apply_(self, function)


def _make_wrapper_subclass(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Build a wrapper on the CPU and stamp it. Given a CUDA device, autograd would ask the driver for streams."""
    index = resolve(next((value for value in args if isinstance(value, Device)), kwargs.get("device")))
    if index is None or index == CPU:
        return original(*args, **kwargs)
    args = tuple(HOST if isinstance(value, Device) else value for value in args)
    wrapper = original(*args, **{name: HOST if name == "device" else value for name, value in kwargs.items()})
    with no_torch_function():
        stamp(TensorBase.untyped_storage(wrapper), Origin(index, How.CREATED, user_stack()))
    return wrapper


def install(patches: Patches) -> None:
    patches.set(
        Tensor,
        device=Getter(TensorBase.device, _device),
        is_cuda=Getter(TensorBase.is_cuda, lambda self: index_of(self) != CPU or TensorBase.is_cuda.__get__(self)),
        is_cpu=Getter(TensorBase.is_cpu, lambda self: index_of(self) == CPU and TensorBase.is_cpu.__get__(self)),
    )
    patches.replace(
        Tensor,
        get_device=lambda self: index_of(self),
        apply_=_apply,
        numpy=_numpy,
        pin_memory=_pin_memory,
        is_pinned=lambda self, device=None: origin_of(self).is_pinned,
        record_stream=lambda self, stream: streams.publish(StreamRecorded, self, streams.id_of(stream)),
    )
    patches.wrap(torch, "get_device", lambda original, input: index_of(input))
    patches.wrap(Tensor, "_make_wrapper_subclass", _make_wrapper_subclass)
    patches.set(Tensor, _make_wrapper_subclass=staticmethod(vars(Tensor)["_make_wrapper_subclass"]))
