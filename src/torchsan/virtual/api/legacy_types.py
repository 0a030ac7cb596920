"""`torch.FloatTensor`, `torch.cuda.FloatTensor` and their kin, and `Tensor.type`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import C
from torchsan.compat.internals import TensorBase
from torchsan.probe.code.frames import user_stack
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import EmptyCreated
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU, UNKNOWN, origin_of, set_origin
from torchsan.virtual.api import factories
from torchsan.virtual.api.transfers import move
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.devices import Machine, usable
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.operands import index_of
from torchsan.virtual.stand_ins import stand_in

KINDS = ["Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"]
HOST_TYPES = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in KINDS}


def _construct(host_type: Callable[..., Tensor], on_gpu: bool, /, *args: Any, **kwargs: Any) -> Tensor:
    if on_gpu:
        device = kwargs.pop("device", None)
        index = usable(state.current) if device is None else index_of(torch.empty(0, device=device))
    else:
        index = CPU
    origin = factories.new_origin(index, "Tensor", names_device=on_gpu)
    # A Python kernel would wrap the new tensor as a plain one, before a subclass could claim it.
    with dispatcher.excluded(dispatcher.INNER):
        tensor = host_type(*args, **kwargs)
    if origin_of(tensor) is UNKNOWN:
        set_origin(tensor, origin)
        if factories.are_sizes(args) and not kwargs.keys() - {"device"}:
            streams.publish(EmptyCreated, tensor)
    return tensor


def _new_tensor(original: Callable[..., Tensor], cls: type, /, *args: Any, **kwargs: Any) -> Tensor:
    """Stamp what `torch.Tensor(3)` creates. To a kernel it looks like a temporary of C++'s."""
    return _construct(functools.partial(original, cls), of_probe(Machine).default_type_is_cuda, *args, **kwargs)


def _is_instance(host_type: type, on_gpu: bool, value: Any) -> bool:
    return isinstance(value, host_type) and isinstance(value, Tensor) and value.is_cuda == on_gpu


def _parse(legacy_type: Any) -> tuple[Any, bool] | None:
    """Return the CPU's type of the same dtype, and whether the given type is CUDA's."""
    if legacy_type in (Tensor, "torch.Tensor"):
        return Tensor, of_probe(Machine).default_type_is_cuda
    name = f"{legacy_type.__module__}.{legacy_type.__name__}" if isinstance(legacy_type, type) else legacy_type
    module, _, short = name.rpartition(".") if isinstance(name, str) else ("", "", "")
    return (HOST_TYPES[short], module != "torch") if module in ("torch", "torch.cuda") and short in HOST_TYPES else None


def _type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = TensorBase.type(self)
        return name.replace("torch.", "torch.cuda.") if self.is_cuda and ".cuda." not in name else name
    if (parsed := _parse(dtype)) is None:
        return TensorBase.type(self, dtype, *args, **kwargs)
    host_type, on_gpu = parsed
    index = index_of(self) if on_gpu == self.is_cuda else usable(state.current) if on_gpu else CPU
    return move(self, index, torch.get_default_dtype() if host_type is Tensor else host_type.dtype)


def _set_default_tensor_type(original: Callable[..., None], legacy_type: Any) -> None:
    host_type, on_gpu = _parse(legacy_type) or (legacy_type, False)
    original(host_type)
    machine = of_probe(Machine)
    machine.default_type_is_cuda, machine.default_device_set = on_gpu, user_stack()


def install(patches: Patches) -> None:
    for name, host_type in HOST_TYPES.items():
        for module, on_gpu in (torch, False), (torch.cuda, True):
            construct = functools.partial(_construct, host_type, on_gpu)
            is_instance = functools.partial(_is_instance, host_type, on_gpu)
            patches.set(module, **{name: stand_in(getattr(module, name), construct, is_instance)})
    patches.wrap(Tensor, "__new__", _new_tensor)
    patches.replace(Tensor, type=_type)
    machine = of_probe(Machine)
    patches.wrap(C, "_set_default_tensor_type", _set_default_tensor_type)
    patches.wrap(C, "_get_default_device", lambda real: "cuda" if machine.default_type_is_cuda else real())
