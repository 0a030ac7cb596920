"""A kernel on every operator that computes, below autograd, which hands each call to an observer."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchsan.compat import dispatcher, relay
from torchsan.compat.dispatcher import INNER, PYTHON, Kernel, KeySet, Registrations, include
from torchsan.compat.interception import hide_from_compiler, is_inside_transform, is_plain
from torchsan.compat.self_test import run_self_test
from torchsan.diff.reference.op_call import Case
from torchsan.diff.reference.ops import Op, computes
from torchsan.probe.patches import Patches

BELOW = dispatcher.keys_below(INNER)
Observer = Callable[[Case, Callable[[], Any]], Any]
"""Gets the call and a function that runs it, and returns the op's result. It sees none of the ops that it calls."""


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


class Tap(Op):
    def __init__(self, name: str, observer: Observer, beneath: Kernel | None) -> None:
        super().__init__(name)
        self._observer, self._beneath = observer, beneath

    def kernel(self, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            if self._beneath is None:
                return self.redispatch(keys & BELOW, *args, **kwargs)
            return self._beneath(keys, *args, **kwargs)

        if relay.IS_NEEDED and keys.has(PYTHON):
            return relay.hand_to_python(self, keys, *args, **kwargs)
        include(INNER, False)
        try:
            if not is_plain(keys) or is_inside_transform():
                return run()
            return (_thread.observer or self._observer)(Case(self, dict(zip(self.names, args), **kwargs)), run)  # noqa: B905
        finally:
            include(INNER, True)


hide_from_compiler(Tap.kernel)


def install(patches: Patches, observer: Observer, beneath: Callable[[str], Kernel] | None) -> None:
    """`beneath` gives the kernels that are on our key already, and that we are to call."""
    registrations = Registrations()
    patches.on_undo(registrations.close)
    if beneath is None:
        run_self_test()
        registrations.pass_through_by_default()
        include(INNER, True)
        patches.on_undo(lambda: include(INNER, False))
        patches.wrap(threading.Thread, "_bootstrap_inner", _start_thread)
    for name in filter(computes, dispatcher.operator_names()):
        if beneath is None:
            registrations.add(name, INNER, Tap(name, observer, None).kernel)
        else:
            registrations.override(name, INNER, Tap(name, observer, beneath(name)).kernel)


def _start_thread(original: Callable[..., None], thread: threading.Thread) -> None:
    include(INNER, True)
    original(thread)


def seen_through(name: str, run: Callable[[], Any]) -> Any:
    """For another kernel on our key, which has switched it off. We see `randn` only by the `normal_` that it calls."""
    include(INNER, not computes(name))
    try:
        return run()
    finally:
        include(INNER, False)


@contextlib.contextmanager
def diverted(observer: Observer) -> Iterator[None]:
    """From within an observer: this thread's calls go to another."""
    previous, _thread.observer = _thread.observer, observer
    include(INNER, True)
    try:
        yield
    finally:
        include(INNER, False)
        _thread.observer = previous
