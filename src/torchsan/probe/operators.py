"""The kernels on our dispatch key below autograd, and the listeners that surround them.

A listener is registered as a kernel in the place of the one that it surrounds, so nobody pays for it until it listens.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torchsan.compat.dispatcher import (
    INNER,
    Future,
    Kernel,
    Key,
    KeySet,
    Operator,
    Registrations,
    include,
    keys_below,
    raw_threads,
)
from torchsan.compat.self_test import run_self_test
from torchsan.probe.patches import Patches

BELOW = keys_below(INNER)


class Operators:
    """A probe's kernels. The virtual GPUs add theirs, and `diff` listens with or without them."""

    def __init__(self) -> None:
        self.registrations = Registrations()
        self.kernels: dict[str, Kernel] = {}
        self.is_started = self.has_listeners = False

    def start(self, patches: Patches, keys: Iterable[Key] = (INNER,)) -> None:
        """Switch the keys on, in this thread and in each that starts later. Only the first call counts."""
        if not self.is_started:
            self.is_started = True
            run_self_test()
            patches.on_undo(self.registrations.close)
            self.registrations.pass_through_by_default()
            _include_in_threads(patches, list(keys))

    def add(self, name: str, kernel: Kernel) -> None:
        self.kernels[name] = kernel
        self.registrations.add(name, INNER, kernel)

    def listen(self, names: Iterable[str], surround: Callable[[str, Kernel], Kernel]) -> None:
        """Replace each operator's kernel by what `surround` makes of its name and that kernel."""
        self.has_listeners = True
        for name in names:
            self.kernels[name] = surround(name, self.kernels.get(name) or functools.partial(_pass_on, Operator(name)))
            self.registrations.override(name, INNER, self.kernels[name])


def _pass_on(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    return operator.redispatch(keys & BELOW, *args, **kwargs)


def _include_in_threads(patches: Patches, keys: list[Key]) -> None:
    """Include the keys wherever a thread begins to run Python: a new thread inherits none."""

    def switch(on: bool) -> None:
        for key in keys:
            include(key, on)

    def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        switch(True)
        return function(*args, **kwargs)

    def entering(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: run(function, *args, **kwargs)

    switch(True)
    patches.on_undo(lambda: switch(False))
    patches.wrap(threading.Thread, "_bootstrap_inner", run)
    patches.wrap(raw_threads, "start_new_thread", lambda start, function, *rest: start(entering(function), *rest))
    for name in "then", "add_done_callback":  # A collective's callbacks run on gloo's threads.
        patches.wrap(Future, name, lambda add, future, callback: add(future, entering(callback)))
