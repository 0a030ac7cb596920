"""Put a side's settings into force in a process, whatever the script itself asks for."""

import re
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchsan.compat.internals import tree_leaves, tree_map
from torchsan.config.sides import SideSettings
from torchsan.probe.code.frames import Owner, caller, owner_of
from torchsan.probe.core import Probe

IN_PLACE = re.compile(r"__setitem__|__i(add|sub|mul|truediv|div|pow)__|.*[^_]_")
WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def apply(probe: Probe, settings: SideSettings) -> None:
    patches = probe.patches
    _set_switches(settings)
    if "fp64" in settings:
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        patches.on_undo(lambda: torch.set_default_dtype(previous))
        mode = Widening()
        mode.__enter__()
        patches.on_undo(lambda: mode.__exit__(None, None, None))
    probe.surround_module = Models(settings).call


def _set_switches(settings: SideSettings) -> None:
    if (threads := settings.get("threads")) and torch.get_num_threads() != int(threads):
        torch.set_num_threads(int(threads))
    if "mkldnn" in settings:
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    if tf32 := settings.get("tf32"):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32 == "on"
    if "flush-denormal" in settings:
        torch.set_flush_denormal(True)


class Models(threading.local):
    """Applies a side's settings to each model: a module that is called from outside any other."""

    def __init__(self, settings: SideSettings) -> None:
        self._settings = settings
        self._is_inside = False
        self._compiled: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()

    def call(self, original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_inside:
            return original(module, *args, **kwargs)
        self._is_inside = True
        try:
            return self._call_model(original, module, args, kwargs)
        finally:
            self._is_inside = False

    def _call_model(self, run: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
        settings = self._settings
        _set_switches(settings)
        if "fp64" in settings:
            args, kwargs = _converted((args, kwargs), WIDER)
            if threading.current_thread() is not threading.main_thread():  # Such as DataParallel's.
                with Widening():
                    return run(model, *args, **kwargs)
        weight = next(model.parameters(), None) if "compile" in settings or "autocast" in settings else None
        if weight is None:  # A loss, or a transform of the data.
            return run(model, *args, **kwargs)
        if "compile" in settings:
            if type(model) not in self._compiled:
                self._compiled[type(model)] = torch.compile(run)
            run = self._compiled[type(model)]
        if "autocast" not in settings:
            return run(model, *args, **kwargs)
        with torch.autocast(weight.device.type, torch.bfloat16):
            output = run(model, *args, **kwargs)
        return _converted(output, {torch.bfloat16: weight.dtype})  # The code around the model expects its usual dtype.


class Widening(TorchFunctionMode):
    """Float32 that the script asks for becomes float64, and so does float32 from elsewhere once it meets float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("view", "__get__", "__set__") or name.startswith(("_amp_", "_fused_")):
            return function(*args, **kwargs)
        # Where torch itself asks for float32, as for a GradScaler's scale, its kernels take nothing else.
        if (frame := caller()) and owner_of(frame.f_code.co_filename) is not Owner.PLATFORM:
            if name == "float":
                return args[0].double()
            args, kwargs = list(map(_wider, args)), {key: _wider(value) for key, value in kwargs.items()}
        dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        if torch.float32 in dtypes and torch.float64 in dtypes and "out" not in kwargs:
            if args and IN_PLACE.fullmatch(name):
                is_narrow = isinstance(args[0], Tensor) and args[0].dtype is torch.float32
                args = [args[0], *_converted(args[1:], {torch.float64: torch.float32} if is_narrow else WIDER)]
            else:
                args, kwargs = _converted((args, kwargs), WIDER)
        return function(*args, **kwargs)


def _wider(value: Any) -> Any:
    if value is torch.FloatTensor:
        return torch.DoubleTensor
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _converted(values: Any, table: dict[torch.dtype, torch.dtype]) -> Any:
    def is_affected(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in table

    if not any(map(is_affected, tree_leaves(values))):
        return values
    return tree_map(lambda leaf: leaf.to(table[leaf.dtype]) if is_affected(leaf) else leaf, values)
