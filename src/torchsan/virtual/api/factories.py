"""Functions that create tensors: they work on the CPU, and the kernels stamp the device that was asked for."""

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.internals import default_device, device_constructors, treat_as_builtin
from torchsan.probe import core
from torchsan.probe.code.frames import caller, user_caller, user_stack
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import EmptyCreated
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.device_names import device_names
from torchsan.probe.tensors.origins import CPU, How, Origin, origin_of, set_origin
from torchsan.virtual.api.transfers import move
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.devices import HOST, Machine, is_index, resolve
from torchsan.virtual.machine.thread_state import placed, state
from torchsan.virtual.operands import index_of

LIKE = ["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like", "normal"]
NEW = ["new", "new_tensor", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"]
FROM_DATA = ("tensor", "as_tensor", "asarray")
FROM_HOST_MEMORY = ["from_numpy", "frombuffer"]
EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new", "new_empty", "new_empty_strided")
MOST_ANSWERS = 32


class _Answers(dict[int, tuple[torch.device, Origin]]):
    """The latest objects that `x.device` has returned, by id, each with the origin of its `x`."""


def remember_answer(device: torch.device, origin: Origin) -> None:
    """Remember whose device this object is: `torch.zeros(n, device=x.device)` is on the CPU only because `x` is."""
    answers = core.current.state[_Answers]
    if len(answers) >= MOST_ANSWERS:
        answers.clear()
    answers[id(device)] = device, origin


def new_origin(index: int, function: str, *, names_device: bool, is_pinned: bool = False) -> Origin:
    is_direct = user_caller() is not None
    details: dict[str, Any] = {"function": function, "names_device": names_device or is_pinned, "is_pinned": is_pinned}
    may_stray = is_direct and index == CPU and not names_device
    if may_stray and "device" not in core.current.options.disable and (frame := caller()):
        details["device_names"] = device_names(frame, state.current)
    return Origin(index, How.CREATED, user_stack(), is_direct=is_direct, **details)


def default_index() -> int | None:
    return resolve(default_device() or ("cuda" if of_probe(Machine).default_type_is_cuda else HOST))


def _create(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if state.target is not None:  # Our own call, come back through `__torch_function__`.
        return original(*args, **kwargs)
    device, out = kwargs.get("device"), kwargs.get("out")
    model = _model(name, args, kwargs) if out is None else out
    if device is None and not kwargs.get("pin_memory") and model is not None and name not in NEW:
        return original(*args, **kwargs)  # The kernel follows the operand.
    index = resolve(device) if device is not None else default_index() if model is None else _index_if_real(model)
    if index is None:
        return original(*args, **kwargs)
    is_pinned = bool(kwargs.pop("pin_memory", False))
    if is_pinned and index != CPU:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if device is not None or model is None:
        kwargs["device"] = HOST
    if index == CPU and not is_pinned and (cause := _followed(device, model)):
        return placed(cause.derived, original, *args, **kwargs)
    origin = new_origin(index, name, names_device=device is not None, is_pinned=is_pinned)
    result = placed(origin, original, *args, **kwargs)
    if isinstance(result, Tensor) and type(result) is Tensor and result.dim() == 0:
        origin.weight = origin.derived.weight = 0  # It goes with any device, so it explains none.
    return result


def _create_empty(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = _create(name, original, *args, **kwargs)
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(result, Tensor)
    if not is_traced and kwargs.get("out") is None and (name != "new" or are_sizes(args[1:])):
        streams.publish(EmptyCreated, result)
    return result


def are_sizes(args: tuple[Any, ...]) -> bool:
    """Whether a legacy constructor takes these for a shape, and not for data."""
    return all(is_index(each) or type(each) is torch.Size for each in args)


def _model(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor whose device the result takes, unless another is given."""
    if name not in LIKE and name not in NEW:
        return None
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _index_if_real(tensor: Tensor) -> int | None:
    return None if tensor.is_meta else index_of(tensor)


def _followed(device: Any, model: Tensor | None) -> Origin | None:
    if device is None:
        return origin_of(model) if model is not None and origin_of(model).stack else None
    answer = of_probe(_Answers).get(id(device))
    return answer[1] if answer else None


def _from_data(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a factory that follows the device of a tensor argument, and may return that argument's own memory."""
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    device = kwargs.get("device")
    if state.target is not None or (name == "tensor" and not given):
        return _create(name, original, *args, **kwargs)
    if device is None and given and default_device() is None:
        index = _index_if_real(given[-1])
    else:
        index = default_index() if device is None else resolve(device)
    if index is None:
        return original(*args, **kwargs)
    if not given:
        return move(_create(name, original, *args, **{**kwargs, "device": HOST}), index)

    def moved(value: Any) -> Any:
        return move(value, index) if isinstance(value, Tensor) else value

    arguments = [moved(value) for value in args]
    kwargs = {**{key: moved(value) for key, value in kwargs.items()}, "device": HOST}
    lead = next(value for value in reversed((*arguments, *kwargs.values())) if isinstance(value, Tensor))
    return placed(origin_of(lead).derived, original, *arguments, **kwargs)


def _from_host_memory(name: str, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    tensor = original(*args, **kwargs)
    set_origin(tensor, new_origin(CPU, name, names_device=False))
    return tensor


def _set_default_device(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    of_probe(Machine).default_device_set = user_stack()


def install(patches: Patches) -> None:
    # Asked for before any is replaced: the default device's mode is handed the originals.
    constructors = device_constructors() | {getattr(torch, name) for name in LIKE}
    for module in torch, torch.fft:
        for name, function in list(vars(module).items()):
            if isinstance(function, BuiltinFunctionType) and function in constructors:
                create = _from_data if name in FROM_DATA or name.startswith("sparse_") else _create
                patches.wrap(module, name, functools.partial(_create_empty if name in EMPTY else create, name))
                treat_as_builtin(getattr(module, name), f"aten::{function.__name__}")
    for name in NEW:
        patches.wrap(Tensor, name, functools.partial(_create_empty if name in EMPTY else _create, name))
    for name in FROM_HOST_MEMORY:
        patches.wrap(torch, name, functools.partial(_from_host_memory, name))
    patches.wrap(torch, "set_default_device", _set_default_device)
