"""Keep torchsan's own errors from the script, whose call goes on as if it were not watched."""

import functools
import signal
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from torchsan.compat.interception import hide_from_compiler

P = ParamSpec("P")
T = TypeVar("T")
NOT_RETURNED: Any = object()
listeners: list[Callable[[Exception], object]] = []
"""Told of each error that is kept from the script."""


class Original:
    """Stands for the function that a wrapper surrounds, during one call, and remembers how that function ended."""

    _result = NOT_RETURNED
    _error: BaseException | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._result = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            self._error = error
            raise
        return self._result

    def holds_back(self, error: BaseException) -> bool:
        """Take an error that has left the wrapper. Return False if it is the script's, and must be raised."""
        if error is self._error or not isinstance(error, Exception) or _is_scripts(error):
            self._error = None  # Its traceback leads back here, and would keep the script's tensors alive.
            return False
        self._ours = error
        return True

    def finish(self, /, *args: Any, **kwargs: Any) -> Any:
        """End the call of a wrapper that has failed. The function runs now only if it has not yet."""
        if self._result is NOT_RETURNED and self._error is None:
            self._result = self.__wrapped__(*args, **kwargs)  # If it fails too, the script's arguments were at fault.
        report(vars(self).pop("_ours"))
        if self._result is NOT_RETURNED:
            raise vars(self).pop("_error")
        return self._result


def guarded(around: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Surround a function by `around`, which gets it as its first argument. Only the function's errors come out.

    The compiler is shown the function alone, since `around` would break its graph.
    """

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        original = Original(function)
        try:
            return around(original, *args, **kwargs)
        except BaseException as error:
            if not original.holds_back(error):
                raise
        return original.finish(*args, **kwargs)

    return replacement


def contained(hook: Callable[P, T]) -> Callable[P, T | None]:
    """Guard a hook that torch or Python calls. If it fails, it returns None."""

    @functools.wraps(hook)
    def run(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            report(error)
            return None

    return run


def for_script(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run the script's code from a wrapper, in the place of the original. Its errors are the script's."""
    return function(*args, **kwargs)


def raise_if_scripts(error: Exception) -> None:
    """Raise an error again that was caught in torchsan's own code, if it is the script's after all."""
    if _is_scripts(error):
        raise error


def report(error: Exception) -> None:
    raise_if_scripts(error)
    for listener in listeners:
        listener(error)


def _is_scripts(error: Exception) -> bool:
    """Whether the error comes from `for_script`, or from a signal's handler, which runs wherever the host waits."""
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = [for_script, *(getattr(each, "func", each) for each in handlers if callable(each))]
    codes = [getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None) for each in functions]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


hide_from_compiler(Original.__call__, with_callees=False)
