"""A function mode that puts each call into torch on the tape. It is always on, so every line here costs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchsan.compat.internals import no_torch_function
from torchsan.compat.modes import MODE_DISPATCH_CODE, is_any_autocast_enabled, mode_at, mode_count, pop_mode, push_mode
from torchsan.numeric import conditions, entries, weight_edits
from torchsan.numeric.conditions import Randomness
from torchsan.numeric.functions import Traits, traits_of
from torchsan.numeric.tape import Call, Scope, Tapes, site_of
from torchsan.probe import bus
from torchsan.probe.frames import Site
from torchsan.probe.values import NO_TENSORS
from torchsan.virtual.state import state

T = TypeVar("T")
MOST_CALLS = 50_000
HOLDERS = (Tensor, tuple, list)
NO_KEYWORDS: dict[str, Any] = {}
_make = tuple.__new__  # A named tuple's own constructor is written in Python.
_traits = functools.lru_cache(maxsize=4096)(traits_of)


class Listener(Protocol):
    def on_read(self, tensor: Tensor, shown: object) -> None: ...
    def on_test(self, tensor: Tensor) -> None: ...
    def on_error(self, error: Exception, arguments: object) -> None: ...
    def on_weight_edit(self, operands: object) -> None: ...


class Recorder(TorchFunctionMode):
    """One for each thread."""

    def __init__(self, tapes: Tapes, listener: Listener, site: Site | None = None, device: int | None = None) -> None:
        """A replica's thread has a GPU of its own, and may have no frame of the user's."""
        self.tapes = tapes
        self.listener = listener
        self.device = device
        self.scope: Scope | None = None
        self.is_checkpointing = False
        self._site = site

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or NO_KEYWORDS
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        traits = _traits(function)
        if traits.native is not None and sys._getframe(1).f_code is not MODE_DISPATCH_CODE:
            function = traits.native
        if not traits.is_taped or self.tapes.obstacle:
            return function(*args, **kwargs)
        if not traits.is_plain:
            return self._call_with_care(function, traits, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.listener.on_error(error, args)
            raise
        self.record(function, traits.name, args, kwargs, result)
        return result

    def record(
        self,
        function: Any,
        name: str,
        args: Any,
        kwargs: Any,
        result: Any,
        randomness: Randomness | None = None,
        depth: int = 2,
    ) -> None:
        """The first `depth` frames are known not to be the user's."""
        if not isinstance(result, HOLDERS):
            return
        try:
            tape = self.tapes.current
            fields = (
                function,
                name,
                [each if type(each) in NO_TENSORS else tape.name(each) for each in args],
                {key: each if type(each) in NO_TENSORS else tape.name(each) for key, each in kwargs.items()}
                if kwargs
                else NO_KEYWORDS,
                tape.name_results(result),
                site_of(sys._getframe(depth), self._site),
                self.scope,
                torch.is_grad_enabled() or self.is_checkpointing,
                conditions.autocast() if is_any_autocast_enabled() else (),
                state.target,
                randomness,
            )
            if (call := _make(Call, fields)).results is not None:
                tape.calls.append(call)
                if len(tape.calls) >= MOST_CALLS:
                    self.tapes.cut()
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.tapes.obstacle = "torchsan's tape failed"
        bus.publish(bus.ListenerFailed(error))

    def _call_with_care(self, function: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        is_wanted, randomness, taped_kwargs = True, None, kwargs
        try:
            if traits.is_random:
                randomness = conditions.randomness()
                if (generator := kwargs.get("generator")) is not None:
                    taped_kwargs = {**kwargs, "generator": generator.clone_state()}
            if traits.writes and not traits.is_entry:
                with no_torch_function():
                    is_wanted = self._before_write(target, traits, args[1:])
        except Exception as error:
            self.fail(error)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.listener.on_error(error, args)
            raise
        if traits.is_read:
            self.listener.on_read(target, result)
        elif traits.is_entry and entries.note_if_from_outside(result, args[1:] if traits.is_method else args):
            self.tapes.current.values.pop(id(result), None)
        elif is_wanted:
            if traits.is_test:
                self.listener.on_test(target)
            self.record(function, traits.name, args, taped_kwargs, target if result is None else result, randomness)
        return result

    def _before_write(self, targets: Any, traits: Traits, operands: Any) -> bool:
        """Whether the call belongs on the tape. A library's initialisation of its weights does not."""
        tape = self.tapes.current
        if traits.name == "grad":
            tape.may_change_gradients |= operands[0] is not None
            return False
        for target in targets if isinstance(targets, list | tuple) else (targets,):
            if not isinstance(target, Tensor) or (target.grad_fn is not None and target._base is None):
                continue
            value = tape.name(target)
            owner = tape.outside_owner(target)
            if traits.name == "data":
                tape.expect_new_memory(value)
            if owner is not None and weight_edits.is_weight(owner):
                if not weight_edits.note(owner, traits.name):
                    return False
                self.listener.on_weight_edit(operands)
            elif owner is not None and traits.name != "data":
                tape.copy_before_write(owner)
                tape.may_change_gradients |= owner.dim() > 0 and owner.is_floating_point()
        return True


def active_recorder() -> Recorder | None:
    count = mode_count()
    return top if count and type(top := mode_at(count - 1)) is Recorder else None


def untaped(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    if is_dynamo_compiling() or (recorder := active_recorder()) is None:
        return function(*args, **kwargs)
    pop_mode()
    try:
        return function(*args, **kwargs)
    finally:
        resume(recorder)


def taped(recorder: Recorder, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """For the script's own code within an untaped call."""
    resume(recorder)
    try:
        return function(*args, **kwargs)
    finally:
        if active_recorder() is recorder:
            pop_mode()


def resume(recorder: Recorder) -> None:
    if not recorder.tapes.obstacle:
        push_mode(recorder)
