"""Other ways to watch a step, and the least that torchsan's own two ways can cost.

Each takes the model and its optimizer, and returns what makes the context for one step.
"""

import contextlib
import functools
import os
import sys
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchsan.compat import dispatcher, modes
from torchsan.compat.internals import flatten_all
from torchsan.numeric.measure import LEAST_POOLED, MOST_POOLED_ELEMENTS

TORCH = os.path.dirname(torch.__file__) + os.sep


class NanMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                leaf.isnan().any().item()
        return result


class BareTape(TorchFunctionMode):
    """Notes each call with its line, and with weak references to its tensors."""

    def __init__(self):
        self.calls, self.kept = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.note(function, args, kwargs, result, sys._getframe(1))
        return result

    def note(self, function, args, kwargs, result, frame):
        while frame.f_code.co_filename.startswith(TORCH):
            frame = frame.f_back
        named = []
        for each in *args, result:
            is_tensor = isinstance(each, torch.Tensor)
            if is_tensor and not each.requires_grad:
                self.kept.append(each)
            named.append(weakref.ref(each) if is_tensor else each)
        self.calls.append((function, named, kwargs, frame.f_code, frame.f_lasti, torch.is_grad_enabled()))


def floor_of_watch(model, optimizer):
    """All that a NaN's line needs, for this one loop: no guard, event or check, and no second thread or optimizer."""
    tape, backward, weights = BareTape(), torch.Tensor.backward, optimizer.param_groups[0]["params"]
    is_small = len(weights) >= LEAST_POOLED and sum(weight.numel() for weight in weights) <= MOST_POOLED_ELEMENTS

    def outside_tape(function):
        def call(*args):
            modes.pop_mode()
            result = function(*args)
            modes.push_mode(tape)
            return result

        return call

    def forward(module, x):
        state, output = torch.default_generator.get_state(), torch.nn.Module.__call__(module, x)
        tape.note(module, (x,), state, output, sys._getframe(2))
        return output

    def read_gradients(loss):
        backward(loss)
        with dispatcher.below_autograd():
            gradients = list(map(torch.Tensor.grad.__get__, weights))
            torch.stack(torch._foreach_norm([loss, *([flatten_all(gradients)] if is_small else gradients)])).tolist()
        tape.calls, tape.kept = [], []

    model.__class__ = type("Taped", (type(model),), {"__call__": outside_tape(forward)})
    torch.Tensor.backward = outside_tape(read_gradients)
    optimizer.zero_grad, optimizer.step = outside_tape(optimizer.zero_grad), outside_tape(optimizer.step)
    modes.push_mode(tape)
    return contextlib.nullcontext


def floor_of_virtual_gpu(_, optimizer):
    """A Python kernel that only passes each operator of the forward pass on, and the optimizer in CUDA's form."""
    from torchsan.probe.operators import BELOW
    from torchsan.virtual.ops.kernels import needs_kernel

    def pass_on(operator, keys, /, *args, **kwargs):
        dispatcher.include(dispatcher.INNER, False)
        result = operator.redispatch(keys & BELOW, *args, **kwargs)
        dispatcher.include(dispatcher.INNER, True)
        return result

    def without_kernels(function):
        def call(*args):
            with dispatcher.excluded(dispatcher.INNER):
                return function(*args)

        return call

    torch.Tensor.backward, optimizer.step = without_kernels(torch.Tensor.backward), without_kernels(optimizer.step)
    optimizer.registrations = registrations = dispatcher.Registrations()
    registrations.pass_through_by_default()
    for name in dispatcher.operator_names():
        if name.startswith("aten::") and needs_kernel(name):
            registrations.add(name, dispatcher.INNER, functools.partial(pass_on, dispatcher.Operator(name)))
    dispatcher.include(dispatcher.INNER, True)
    optimizer.param_groups[0]["foreach"] = True
    return contextlib.nullcontext


PEERS = {
    "detect_anomaly": lambda *_: functools.partial(torch.autograd.set_detect_anomaly, True),
    "nan_mode": lambda *_: NanMode,
    "debug_mode": lambda *_: DebugMode,
    "floor_of_watch": floor_of_watch,
    "floor_of_virtual_gpu": floor_of_virtual_gpu,
}
