"""What each thread is doing with the virtual GPUs."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torchsan.probe.tensors.origins import ANYWHERE, CPU, How, Origin

T = TypeVar("T")


class ThreadState(threading.local):
    current = 0
    """`torch.cuda.current_device()`"""
    target: Origin | None = None
    """During a factory call or a transfer: the origin of what the operators create."""
    last = CPU
    """Where the last operator ran."""
    leaves_gradients = False
    """`Tensor.grad` gives no origin, since the caller will not ask for one."""


state = ThreadState()


def placed(origin: Origin, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function, and give this origin to the tensors that it creates."""
    previous, state.target = state.target, origin
    try:
        return function(*args, **kwargs)
    finally:
        state.target = previous


@functools.cache
def anywhere(guess: int) -> Origin:
    return Origin(ANYWHERE, How.UNKNOWN, device=guess)
