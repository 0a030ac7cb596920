"""The one function mode, which sees the script's calls into torch. It is on in every step, so every line here costs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchsan.compat import modes
from torchsan.compat.modes import MODE_DISPATCH_CODE, mode_at, mode_count, pop_mode, push_mode
from torchsan.probe import bus, core, guard
from torchsan.probe.events.loop import (
    CallFailed,
    CaptureStarting,
    LossCalled,
    ModeEnded,
    Swapping,
    Traced,
    Wrote,
)
from torchsan.probe.events.program import Exit
from torchsan.probe.loop.calls import tell
from torchsan.probe.loop.function_traits import Traits, traits_of
from torchsan.probe.patches import Patches

T = TypeVar("T")
NO_KEYWORDS: dict[str, Any] = {}
COMPILED = "this compiled code cannot be replayed; run with TORCHDYNAMO_DISABLE=1"
CAPTURED = "a CUDA graph cannot be replayed"
TOLD_UNTAPED = ("grad", "_set_grad_enabled")
UNKNOWN = Traits("", is_taped=False)
_traits = functools.lru_cache(maxsize=4096)(traits_of)


class Tape(Protocol):
    """The slot for the one observer that must surround calls, and so cannot make do with events."""

    def record(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> None: ...
    def prepare(self, function: Any, traits: Traits, args: Any, kwargs: Any) -> Callable[[Any], None]: ...
    def prepare_compiled(self, function: Any, args: Any, kwargs: Any) -> Callable[[Any, bool], None]: ...
    def fail(self, error: Exception) -> None: ...
    def on_error(self, error: Exception, arguments: object) -> None: ...


class FunctionMode(TorchFunctionMode):
    """Passes each call into torch to the tape, and publishes calls of losses. Each thread has its own."""

    def __init__(self, tape: Tape | None = None) -> None:
        self.tape: Any = tape
        self.has_ended = False
        self.has_gaps = False
        """It has ended, or has missed the calls within compiled code."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or NO_KEYWORDS
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        try:
            traits = _traits(function)
            if traits.native is not None and sys._getframe(1).f_code is not MODE_DISPATCH_CODE:
                function = traits.native
            tape = self.tape if traits.is_taped else None
            finish = None if tape is None or traits.is_plain else tape.prepare(function, traits, args, kwargs)
        except Exception as ours:
            self._fail(ours)
            traits, tape, finish = UNKNOWN, None, None
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if tape is not None:
                guard.contained(tape.on_error)(error, args)
            bus.publish(CallFailed(error, traits.name, (*args, *kwargs.values())))
            raise
        try:
            if finish is not None:
                finish(result)
            elif tape is not None:
                tape.record(function, traits.name, args, kwargs, result)
            episode = core.current.episode
            if not (episode.pace or episode.calls_to_tell or traits.writes or traits.is_loss or kwargs):
                return result
            writes = (traits.writes or "out" in kwargs or kwargs.get("inplace")) and traits.name not in ("data", "grad")
            if writes and (episode.pace or torch.is_grad_enabled()):
                bus.publish(Wrote(kwargs.get("out", args[:1])))
            is_told = (episode.calls_to_tell or episode.pace) and not self.has_gaps
            if is_told and (traits.is_taped or traits.name in TOLD_UNTAPED):
                tell(traits.name, args, kwargs, result, writes=traits.writes)
            if traits.is_loss and bus.is_heard(LossCalled):
                bus.publish(LossCalled(traits.name, args, kwargs, result))
        except Exception as ours:
            self._fail(ours)
        return result

    def _fail(self, error: Exception) -> None:
        (guard.report if self.tape is None else self.tape.fail)(error)


class MainMode:
    """Owns the function mode of the thread that begins an episode."""

    def __init__(self) -> None:
        self.mode = FunctionMode()
        core.current.episode.patches.on_undo(lambda: self.end("the watch has ended"))
        push_mode(self.mode)

    def end(self, reason: str) -> None:
        if not self.mode.has_ended:
            self.mode.has_ended = self.mode.has_gaps = True
            bus.publish(ModeEnded(reason))
        modes.remove_modes(FunctionMode)

    @bus.on(CaptureStarting)
    def on_capture(self, _: CaptureStarting) -> None:
        self.end(CAPTURED)

    @bus.on(Exit)
    def on_exit(self, _: Exit) -> None:
        self.end("the process is ending")


def active_mode() -> FunctionMode | None:
    count = mode_count()
    return top if count and type(top := mode_at(count - 1)) is FunctionMode else None


def unwatched(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function outside our mode."""
    if not (count := mode_count()) or type(mode := mode_at(count - 1)) is not FunctionMode:
        return function(*args, **kwargs)
    pop_mode()
    try:
        return function(*args, **kwargs)
    finally:
        resume(mode)


def unwatched_if_steady(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call one of torch's loops over the weights, outside our mode once the checks have seen it."""
    return unwatched(function, *args, **kwargs) if is_resting() else function(*args, **kwargs)


def is_resting() -> bool:
    return core.current.episode.is_steady and not core.current.episode.calls_to_tell


def watched(mode: FunctionMode, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the script's own code from within an unwatched call."""
    resume(mode)
    try:
        return function(*args, **kwargs)
    finally:
        if active_mode() is mode:
            pop_mode()


def resume(mode: FunctionMode) -> None:
    if not mode.has_ended and (mode.tape is not None or bus.is_wanted(LossCalled, Traced)):
        push_mode(mode)


def _swap_tensors(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    bus.publish(Swapping(), even_if_muted=True)
    unwatched(original, *args, **kwargs)


def install(patches: Patches) -> None:
    """Start the mode. Call this after attaching the listeners that need the tape at `Exit`."""
    patches.wrap(torch.utils, "swap_tensors", _swap_tensors)
    bus.attach(MainMode)
    patches.wrap(torch.Tensor, "backward", unwatched)
    for name in "unscale_", "update":
        patches.wrap(torch.amp.GradScaler, name, unwatched)
    patches.wrap(torch.optim.swa_utils.AveragedModel, "update_parameters", unwatched_if_steady)
    patches.wrap(torch.overrides, "has_torch_function", _has_torch_function)


def _has_torch_function(original: Callable[[Any], bool], values: Any) -> bool:
    """Hide our mode from attention's fast paths, which it would turn off. They round differently."""
    if not mode_count():
        return original(values)
    with modes.without_modes(FunctionMode):
        return original(values)
