"""Put each call into torch on the tape. This runs in every step, so every line here costs."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from torchsan.compat.internals import base_of, no_torch_function
from torchsan.compat.modes import is_any_autocast_enabled
from torchsan.numeric import inputs, weight_edits
from torchsan.numeric.tape import call_state
from torchsan.numeric.tape.call_state import Randomness
from torchsan.numeric.tape.calls import Scope, TapedCall, Tapes
from torchsan.numeric.tape.compiled import CompiledCall
from torchsan.probe import core, guard
from torchsan.probe.code.frames import NOT_WALKED, Site, is_users_function, sites_of
from torchsan.probe.loop.function_mode import COMPILED, NO_KEYWORDS, MainMode, active_mode
from torchsan.probe.loop.function_traits import Traits
from torchsan.probe.values import NO_TENSORS
from torchsan.virtual.machine.thread_state import state

MOST_CALLS = 50_000
HOLDERS = (Tensor, tuple, list, dict)
_make = tuple.__new__  # A named tuple's own constructor is written in Python.


class Listener(Protocol):
    def on_read(self, tensor: Tensor, shown: object) -> None: ...
    def on_test(self, tensor: Tensor) -> None: ...
    def on_error(self, error: Exception, arguments: object) -> None: ...
    def on_failed_module(self, error: Exception, stand_in: Tensor) -> None: ...
    def on_weight_edit(self, weight: Tensor, operands: object) -> None: ...


class TapeRecorder:
    """Writes the function mode's calls to the tape. Each thread has its own."""

    def __init__(self, tapes: Tapes, listener: Listener, site: Site | None = None, device: int | None = None) -> None:
        """`site` and `device` are for a replica's thread, which has its own GPU and may have no frame of the user's."""
        self.tapes = tapes
        self.listener = listener
        self.device = device
        self.scope: Scope | None = None
        self.walked = NOT_WALKED
        """The start of the call that `scope` stands for."""
        self.is_checkpointing = False
        self.compiled: CompiledCall | None = None
        self._site = site

    def on_error(self, error: Exception, arguments: object) -> None:
        self.listener.on_error(error, arguments)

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
        """Append a call to the tape. The first `depth` frames are known not to be the user's."""
        if not isinstance(result, HOLDERS):
            if name != "register_hook" or not is_users_function(args[1]):
                return
            result = args[0]
            self.tapes.current.effects += 1
        tape, (site, library) = self.tapes.current, sites_of(sys._getframe(depth), self.walked)
        fields = (
            function,
            name,
            [each if type(each) in NO_TENSORS else tape.name(each) for each in args],
            {key: each if type(each) in NO_TENSORS else tape.name(each) for key, each in kwargs.items()}
            if kwargs
            else NO_KEYWORDS,
            tape.name_results(result),
            site or self._site or library,
            self.scope,
            torch.is_grad_enabled() or self.is_checkpointing,
            call_state.autocast() if is_any_autocast_enabled() else (),
            state.target,
            randomness,
            library,
        )
        if (call := _make(TapedCall, fields)).results is not None:
            tape.calls.append(call)
            if len(tape.calls) >= MOST_CALLS:
                self.tapes.cut()

    def fail(self, error: Exception) -> None:
        """Report an error of our own, and end the tape: with a call missing, a replay would mislead."""
        guard.report(error)
        stop_taping(core.of_episode(Tapes), "torchsan's tape failed")

    def prepare(self, function: Any, traits: Traits, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """Save what a call that is not plain would change. Return the function that takes its result."""
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        is_wanted, randomness = True, None
        if traits.is_random:
            randomness = call_state.randomness()
            if (generator := kwargs.get("generator")) is not None:
                kwargs = {**kwargs, "generator": generator.clone_state()}
                self.tapes.current.effects += 1
        if traits.writes and not traits.is_entry:
            with no_torch_function():
                is_wanted = self._before_write(target, traits, args[1:])

        def finish(result: Any) -> None:
            self.tapes.current.effects += traits.is_test or (traits.is_read and isinstance(result, float | str))
            if traits.is_read:
                self.listener.on_read(target, result)
            elif traits.is_entry and inputs.note_if_from_outside(result, args[1:] if traits.is_method else args):
                self.tapes.current.values.pop(id(result), None)
            elif is_wanted:
                if traits.is_test:
                    self.listener.on_test(target)
                self.record(function, traits.name, args, kwargs, target if result is None else result, randomness)

        return finish

    def prepare_compiled(self, function: Any, args: Any, kwargs: Any) -> Callable[[Any, bool], None]:
        """Suspend the tape for a compiled function or module. Return the function that takes its result."""
        call = self.compiled = CompiledCall(self.tapes, self.record, function, args, kwargs)

        def finish(result: Any, is_update: bool) -> None:
            self.compiled, is_taped = None, call.end(result, is_update)
            if not is_taped and self.tapes.obstacle == COMPILED:
                stop_taping(self.tapes, COMPILED)

        return finish

    def _before_write(self, targets: Any, traits: Traits, operands: Any) -> bool:
        """Save what a write would destroy. Return whether to tape it: a library's initialisation is left out."""
        tape = self.tapes.current
        if traits.name == "grad":
            tape.may_change_gradients |= operands[0] is not None
            return False
        for target in targets if isinstance(targets, list | tuple) else (targets,):
            if not isinstance(target, Tensor) or (target.grad_fn is not None and base_of(target) is None):
                continue
            value = tape.name(target)
            owner = tape.outside_owner(target)
            tape.effects += owner is not None
            if traits.name == "data":
                tape.expect_new_memory(value)
            if owner is not None and weight_edits.is_weight(owner):
                if not weight_edits.note(owner, traits.name):
                    return False
                self.listener.on_weight_edit(owner, operands)
            elif owner is not None and traits.name != "data":
                tape.copy_before_write(owner)
                tape.may_change_gradients |= owner.dim() > 0 and owner.is_floating_point()
        return True


def active_recorder() -> TapeRecorder | None:
    mode = active_mode()
    return mode.tape if mode else None


def stop_taping(tapes: Tapes, reason: str) -> None:
    tapes.obstacle = reason
    core.of_episode(MainMode).mode.tape = None
