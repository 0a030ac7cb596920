"""Report the error that ends a `multiprocessing` child, which catches it before `sys.excepthook` can see it."""

import importlib
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from torchsan.activation.uncaught import UncaughtErrors
from torchsan.probe import bus
from torchsan.probe.events.program import Exit
from torchsan.probe.guard import guarded
from torchsan.probe.patches import Patches


def install(patches: Patches, uncaught: UncaughtErrors) -> None:
    def report_errors_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            uncaught.hear(error)
            raise

    def run(original: Callable[..., Any], process: BaseProcess) -> None:
        try:
            report_errors_of(original, process)
        finally:
            bus.publish(Exit())  # A forked process skips `atexit`.

    def spawned(original: Callable[..., Any], function: Callable[..., Any], /, *args: Any) -> None:
        original(guarded(report_errors_of, function), *args)

    patches.wrap(BaseProcess, "run", run)
    patches.wrap(importlib.import_module("torch.multiprocessing.spawn"), "_wrap", spawned)
