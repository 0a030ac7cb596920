"""A process from `multiprocessing` catches the error that ends it, so `sys.excepthook` never hears of it."""

import functools
import importlib
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from torchsan.activation.uncaught import UncaughtErrors
from torchsan.probe import bus
from torchsan.probe.events.program import Exit
from torchsan.probe.patches import Patches


def install(patches: Patches, uncaught: UncaughtErrors) -> None:
    def heard(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            uncaught.hear(error)
            raise

    def run(original: Callable[..., Any], process: BaseProcess) -> None:
        try:
            heard(original, process)
        finally:
            bus.publish(Exit())  # A forked process skips `atexit`.

    def spawned(original: Callable[..., Any], function: Callable[..., Any], /, *args: Any) -> None:
        original(functools.partial(heard, function), *args)

    patches.wrap(BaseProcess, "run", run)
    patches.wrap(importlib.import_module("torch.multiprocessing.spawn"), "_wrap", spawned)
