"""Keep each gradient on its tensor's device. Autograd's C++ cannot, as it sees only the CPU."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.nn import Parameter

from torchsan.compat.gpus import function_of
from torchsan.compat.internals import TensorBase, no_torch_function
from torchsan.probe import bus, core
from torchsan.probe.code.frames import user_caller
from torchsan.probe.events.faults import MisplacedGradient, refuse
from torchsan.probe.events.program import NonLeafGradientRead
from torchsan.probe.patches import Patches
from torchsan.probe.tensors import edits
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import ANYWHERE, UNKNOWN, origin_of, set_origin, storages_of
from torchsan.virtual.api.transfers import move
from torchsan.virtual.machine.devices import Machine, device_at
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.operands import index_of
from torchsan.virtual.stand_ins import Getter

_set_stock_grad: Callable[[Tensor, Any], None] = TensorBase.grad.__set__
_stock_grad = TensorBase.grad.__get__


def send_gradient_home(tensor: Tensor) -> None:
    """Move the gradient back to the tensor's device, for an operand that CUDA reads across devices."""
    if tensor.grad_fn is None or not torch.is_grad_enabled():
        return
    home, position = index_of(tensor), tensor.output_nr

    def hook(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(move(g, home) if g is not None and at == position else g for at, g in enumerate(grads))

    tensor.grad_fn.register_prehook(hook)


def _get_grad(self: Tensor) -> Tensor | None:
    """Return the gradient, on its tensor's device. C++ accumulates without regard to devices."""
    gradient: Tensor | None = _stock_grad(self)
    if gradient is None:
        if not self.is_leaf and (site := user_caller()):
            bus.publish(NonLeafGradientRead(self, site))
    elif not state.leaves_gradients:
        owner, own = origin_of(self), origin_of(gradient)
        if own is UNKNOWN or (owner.place != own.place and not _stays(gradient)):
            set_origin(gradient, owner.derived)
    return gradient


def bring_home(weights: Sequence[Tensor]) -> None:
    """Give the weights' gradients their origins."""
    with no_torch_function():
        for weight in weights:
            if weight.is_leaf or weight.retains_grad:
                _get_grad(weight)


def are_at_home(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    """Whether these are the weights' own gradients, and so on their devices even if they have no origin yet."""
    if core.current.state[Machine].has_left_gradients or set(map(type, weights)) != {Parameter}:
        return False
    with no_torch_function():
        return all(map(operator.is_, map(_stock_grad, weights), gradients))


def leave_gradient_behind(tensor: Tensor) -> None:
    """Keep the gradient where it is when `.data` is replaced, as offloading does."""
    if tensor.is_leaf and _stock_grad(tensor) is not None:
        for storage in storages_of(_get_grad(tensor)):  # type: ignore[arg-type]
            facts_of(storage).stays = core.of_probe(Machine).has_left_gradients = True


def _stays(gradient: Tensor) -> bool:
    return any(facts_of(storage).stays for storage in storages_of(gradient))


def _set_grad(self: Tensor, gradient: Any) -> None:
    if gradient is None:
        _set_stock_grad(self, None)
        return
    if isinstance(gradient, Tensor) and origin_of(self).place != ANYWHERE and _is_elsewhere(gradient, index_of(self)):
        given, own = gradient.device, self.device
        message = (
            f"attempting to assign a gradient with device type '{given.type}' to a tensor with device type "
            f"'{own.type}'. Please ensure that the gradient and the tensor are on the same device"
            if given.type != own.type
            else f"attempting to assign a gradient located on device with index '{given.index}' to a tensor located on "
            f"device with index '{own.index}'. Please ensure that the gradient and the tensor are on the same device"
        )
        refuse(MisplacedGradient(RuntimeError(message), gradient, own))
        gradient = move(gradient, index_of(self))
    _set_stock_grad(self, gradient)
    if core.current.tracks_edits:
        edits.note_edit([gradient])


def _is_elsewhere(tensor: Tensor, index: int) -> bool:
    return origin_of(tensor).place not in (ANYWHERE, index) and not tensor.is_meta


def _validated(gradient: Any, index: int | None, position: int, source: str = "") -> Any:
    """Check a gradient's device as the engine does: move a 0-dim one, and refuse any other."""
    if index is None or not isinstance(gradient, Tensor) or not _is_elsewhere(gradient, index):
        return gradient
    if gradient.dim():
        expected = device_at(index)
        message = f"{source}invalid gradient at index {position} - expected device {expected} but got {gradient.device}"
        refuse(MisplacedGradient(RuntimeError(message), gradient, expected))
    return move(gradient, index)


def _firm_index(value: Any) -> int | None:
    is_known = isinstance(value, Tensor) and value.requires_grad and origin_of(value).place != ANYWHERE
    return index_of(value) if is_known else None


def _run_backward(
    original: Callable[..., Any], outputs: Sequence[Any], grads: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    if len(grads) == len(outputs):
        grads = tuple(_validated(grads[at], _firm_index(output), at) for at, output in enumerate(outputs))
    results = original(outputs, grads, *args, **kwargs)
    if results is None:
        return None
    inputs = args[2] if len(args) > 2 else kwargs["inputs"]
    return tuple(map(_delivered, results, map(_firm_index, inputs)))


def _delivered(gradient: Any, index: int | None) -> Any:
    if index is None or not isinstance(gradient, Tensor) or index_of(gradient) == index or gradient.is_meta:
        return gradient
    return move(gradient, index)


def _apply(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    result = original(cls, *args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    for output in outputs:
        if isinstance(output, Tensor) and function_of(output.grad_fn) is cls:
            devices = [index_of(value) if isinstance(value, Tensor) else None for value in outputs]
            vars(output.grad_fn)["_devices"] = list(map(_firm_index, args)), devices
            core.of_probe(Machine).plain_passes = 0
            break
    return result


def _backward(original: Callable[..., Any], context: Any, /, *grads: Any) -> Any:
    inputs, outputs = vars(context).get("_devices", ((), ()))
    if len(outputs) == len(grads):
        grads = tuple(map(_delivered, grads, outputs))
    result = original(context, *grads)
    source = f"Function {type(context).__name__} returned an "
    if not isinstance(result, tuple):
        return _validated(result, inputs[0] if inputs else None, 0, source)
    return tuple(_validated(g, inputs[at] if at < len(inputs) else None, at, source) for at, g in enumerate(result))


def install(patches: Patches) -> None:
    patches.set(Tensor, grad=Getter(TensorBase.grad, _get_grad, _set_grad, TensorBase.grad.__delete__))
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patches.wrap(Function, "apply", _apply)
    patches.wrap(BackwardCFunction, "apply", _backward)
