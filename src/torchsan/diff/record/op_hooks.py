"""A kernel on every operator that computes, below autograd, which hands each call to an observer."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torchsan.compat import dispatcher, relay
from torchsan.compat.dispatcher import INNER, PYTHON, Kernel, KeySet, include
from torchsan.compat.interception import hide_from_compiler, is_inside_transform, is_plain
from torchsan.diff.reference.op_call import OpCall
from torchsan.diff.reference.ops import Op, computes
from torchsan.probe.core import of_probe
from torchsan.probe.operators import Operators
from torchsan.probe.patches import Patches

Observer = Callable[[OpCall, Callable[[], Any]], Any]
"""Gets the call and a function that runs it, and returns the op's result. It sees none of the ops that it calls."""


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


class OpHook(Op):
    def __init__(self, name: str, observer: Observer, beneath: Kernel) -> None:
        super().__init__(name)
        self._observer, self._beneath = observer, beneath

    def kernel(self, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return self._beneath(keys, *args, **kwargs)

        if relay.IS_NEEDED and keys.has(PYTHON):
            return relay.hand_to_python(self, keys, *args, **kwargs)
        include(INNER, False)
        try:
            if not is_plain(keys) or is_inside_transform():
                return run()
            return (_thread.observer or self._observer)(OpCall(self, dict(zip(self.names, args), **kwargs)), run)  # noqa: B905
        finally:
            include(INNER, True)


hide_from_compiler(OpHook.kernel)


def install(patches: Patches, observer: Observer) -> None:
    operators = of_probe(Operators)
    operators.start(patches)
    names = filter(computes, dispatcher.operator_names())
    operators.listen(names, lambda name, beneath: OpHook(name, observer, beneath).kernel)


def seen_through(name: str, run: Callable[[], Any]) -> Any:
    """Run a call from another kernel on our key, and still see its parts: `randn` shows only as `normal_`."""
    include(INNER, not computes(name))
    try:
        return run()
    finally:
        include(INNER, False)


@contextlib.contextmanager
def diverted(observer: Observer) -> Iterator[None]:
    """Send this thread's calls to another observer, from within an observer."""
    previous, _thread.observer = _thread.observer, observer
    include(INNER, True)
    try:
        yield
    finally:
        include(INNER, False)
        _thread.observer = previous
