"""Run a plain backward pass without our kernels, which would be most of a step's.

torch's own nodes cannot mix devices, so there the kernels only hand an origin on, and `Tensor.grad` gives a gradient
its origin anyway. Only Python code can tell the difference. So a pass runs bare after several that needed nothing
else, and if Python code runs in it after all, a profile function gives that code its kernels back.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.dispatcher import INNER, OUTER, KeySet, Operator, include, is_included, keys_with
from torchsan.compat.internals import is_in_backward
from torchsan.probe import core
from torchsan.probe.code.frames import Owner, owner_of
from torchsan.probe.core import When, of_probe
from torchsan.probe.guard import contained
from torchsan.probe.operators import Operators
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import PLAIN_TYPES, UNKNOWN, Origin, common_place, origin_of, set_origin
from torchsan.probe.tensors.watchlist import Watchlist
from torchsan.probe.values import tensors_given
from torchsan.virtual.machine.devices import Machine
from torchsan.virtual.ops.computing import kernels_must_run

PLAIN_PASSES_FIRST = 8
BELOW = dispatcher.keys_below(OUTER)
WEAK_CONTAINERS = ("weakref", "_weakrefset")
"""The modules whose code runs when the pass frees a tensor that is in one."""
CALLED_BY_ENGINE = 2
"""The depth of a function that the engine calls, counted from the profile function's start."""


class _Passes:
    has_hooks = False
    """The script has code that runs in backward passes. It may do so in any of them."""
    sees_collectives = False


class _Tripwire:
    """A profile function that switches the kernels on for as long as Python code runs."""

    def __init__(self, home: Origin) -> None:
        self._home, self._depth = home, 0

    def __call__(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            self._depth += 1
            if self._depth == CALLED_BY_ENGINE:
                self._enter(frame)
                include(INNER, True)
        elif event == "return":
            if self._depth == CALLED_BY_ENGINE:
                include(INNER, False)
            self._depth -= 1

    @contained
    def _enter(self, frame: FrameType) -> None:
        if is_in_backward() and frame.f_globals.get("__name__") not in WEAK_CONTAINERS:
            of_probe(_Passes).has_hooks |= owner_of(frame.f_code.co_filename) is not Owner.TORCHSAN
            names, rest, _, values = inspect.getargvalues(frame)
            for tensor in tensors_given(map(values.get, [*names, rest or ""])):
                if type(tensor) in PLAIN_TYPES and origin_of(tensor) is UNKNOWN and _may_be_gradient(tensor):
                    set_origin(tensor, self._home)


def _may_be_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _run_backward(original: Callable[..., Any], outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    machine, passes = of_probe(Machine), of_probe(_Passes)
    machine.plain_passes += 1
    is_plain = machine.plain_passes > PLAIN_PASSES_FIRST and not passes.has_hooks
    only_accumulates = kwargs.get("accumulate_grad") and len(args) > 2 and not args[2]  # That is `create_graph`.
    if not (is_plain and only_accumulates) or _is_watched() or common_place(outputs) is None:
        return original(outputs, *args, **kwargs)
    if not passes.sees_collectives:
        passes.sees_collectives = True
        _see_collectives()
    tripwire = _Tripwire(origin_of(outputs[0]).derived)
    try:
        include(INNER, False)
        sys.setprofile(tripwire)
        return original(outputs, *args, **kwargs)
    finally:
        sys.setprofile(None)
        include(INNER, True)


def _is_watched() -> bool:
    """Whether a check, a guard or a profiler may want to see this pass, or it runs within a kernel."""
    is_checked = core.current.episode.pace is not When.ALWAYS or of_probe(Watchlist) or kernels_must_run()
    is_nested = sys.getprofile() is not None or not is_included(INNER) or is_in_backward()
    return bool(is_checked or is_nested or torch.are_deterministic_algorithms_enabled())


def _see_collectives() -> None:
    """Let the collectives of DDP's reducer trip the wire before they pass the key on which NCCL is emulated."""
    for name in dispatcher.operator_names():
        if name.startswith("c10d::"):
            of_probe(Operators).registrations.add(name, OUTER, functools.partial(_collective, Operator(name)))


def _collective(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    if type(tripwire := sys.getprofile()) is not _Tripwire or not is_included(INNER):
        return operator.redispatch(keys & BELOW, *args, **kwargs)
    sys.setprofile(None)  # It would be called for each of the hundreds of calls that log a collective.
    try:
        return operator.redispatch(keys_with(keys, INNER) & BELOW, *args, **kwargs)
    finally:
        sys.setprofile(tripwire)


def _register_hook(original: Callable[..., Any], tensor: Tensor, hook: Any) -> Any:
    """Note the script's hook. One written in C, such as a list's `append`, would not trip the wire."""
    is_ours = type(hook) is FunctionType and owner_of(hook.__code__.co_filename) is Owner.TORCHSAN
    of_probe(_Passes).has_hooks |= not is_ours
    return original(tensor, hook)


def install(patches: Patches) -> None:
    """Call this before anything else wraps the engine's entry."""
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patches.wrap(Tensor, "register_hook", _register_hook)
