"""Dispatch keys are switched on per thread, and a new thread inherits none."""

import _thread
import threading
from collections.abc import Callable
from typing import Any

import torch

from torchsan.compat.dispatcher import AUTOCAST_CUDA, INNER, OUTER, include
from torchsan.probe.patches import Patches
from torchsan.virtual.machine.thread_state import state


def _switch(on: bool) -> None:
    # Real CUDA tensors carry the autocast key themselves. It stays masked until autocast is enabled.
    for key in INNER, OUTER, AUTOCAST_CUDA:
        include(key, on)


def _entering(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        _switch(True)
        return function(*args, **kwargs)

    return run


def install(patches: Patches) -> None:
    _switch(True)
    patches.on_undo(vars(state).clear)
    patches.on_undo(lambda: _switch(False))
    patches.set(threading.Thread, _bootstrap_inner=_entering(threading.Thread._bootstrap_inner))  # type: ignore[attr-defined]
    patches.wrap(_thread, "start_new_thread", lambda start, function, *rest: start(_entering(function), *rest))
    for name in "then", "add_done_callback":  # A collective's callbacks run on gloo's threads.
        patches.wrap(torch._C.Future, name, lambda add, future, callback: add(future, _entering(callback)))
