"""Observe the calls of compiled code from outside. The compiler must not see our mode, and we see nothing within."""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from torchsan.compat import compiler
from torchsan.compat.internals import is_in_backward
from torchsan.compat.modes import mode_at, mode_count, pop_mode
from torchsan.probe import bus, core, guard
from torchsan.probe.code.frames import Owner, outward, owner_of
from torchsan.probe.events.loop import BeforeCompiledUpdate, CompiledBackwardEnded, CompiledCallEnded, CompiledStep
from torchsan.probe.events.program import Unchecked
from torchsan.probe.loop.function_mode import COMPILED, FunctionMode, MainMode, active_mode, resume
from torchsan.probe.loop.optimizers import take_compiled_steps
from torchsan.probe.loop.progress import Progress, is_hidden
from torchsan.probe.patches import Patches

STEPS_UNSEEN = (
    "an optimizer steps inside compiled code, which the checks of training, memory and replicas cannot follow; "
    "run with TORCHDYNAMO_DISABLE=1 to have them"
)
PACKAGE = os.path.join(Path(__file__).parents[2], "")
MAY_BE_COMPILED = PACKAGE + "remedies", PACKAGE + "diff"
"""A script may compile the remedies, and `diff` compiles functions of its own."""


class CompiledCalls:
    """Counts the backward passes and optimizer steps within compiled code."""

    def __init__(self) -> None:
        self.is_running = False
        self._passes = 0
        self._stepped: dict[Optimizer, None] = {}
        """The optimizers that have stepped in the running call, in order."""
        self._is_update: dict[int, bool] = {}
        """By a function's id: whether it has ever stepped with gradients that were made before its call."""

    def on_backward(self, losses: list[Tensor]) -> None:
        self._passes += 1
        self._count(self._take_steps())  # One call may be a whole epoch.
        bus.publish(CompiledBackwardEnded(losses))

    def _take_steps(self) -> list[Optimizer]:
        self._stepped |= dict.fromkeys(latest := take_compiled_steps())
        return latest

    def _count(self, stepped: list[Optimizer]) -> None:
        for optimizer in stepped:
            core.current.episode.compiled_steps += 1
            bus.publish(Unchecked(STEPS_UNSEEN))
            bus.publish(CompiledStep(optimizer))

    def begin(self, function: Any, tape: Any, args: Any, kwargs: Any) -> Callable[[Any, bool], None]:
        """Note the state before a call. Return the function that takes its result, and whether it has returned."""
        progress, passes = core.of_episode(Progress), self._passes
        if may_update := self._is_update.get(id(function), bool(progress.passes or passes)):
            bus.publish(BeforeCompiledUpdate())
        finish_taping = tape and tape.prepare_compiled(function, args, kwargs)
        self.is_running = True

        def finish(result: Any, has_returned: bool) -> None:
            self.is_running, has_passed, uncounted = False, self._passes != passes, self._take_steps()
            stepped, self._stepped = list(self._stepped), {}
            self._is_update[id(function)] = self._is_update.get(id(function)) or bool(stepped and not has_passed)
            if finish_taping:
                finish_taping(result, bool(stepped))
            if may_update or has_passed or stepped:
                bus.publish(CompiledCallEnded(stepped, has_passed))
            if has_passed or stepped:
                progress.end_step()
            if has_returned:  # `--steps` must not hide an error by ending the run.
                self._count(uncounted)

        return finish


def install(patches: Patches) -> None:
    prepare = functools.cache(lambda: _watch_compiled_calls(patches))
    patches.wrap(torch, "compile", functools.partial(_compile, prepare))


def _compile(prepare: Callable[[], None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    prepare()
    return original(*args, **kwargs)


def _watch_compiled_calls(patches: Patches) -> None:
    """Keep the mode from the compiler: pause it around each compiled call, or end it where that has not worked."""

    def choose(original: Callable[[Any], Any], callback: Any) -> Any:
        if compiler.is_switched_off():
            return None  # So that the call does not pass for compiled.
        if (chosen := original(callback)) and not (main := core.of_episode(MainMode)).mode.has_ended:
            main.mode.has_gaps = True
            if any(type(mode_at(position)) is FunctionMode for position in range(mode_count())):
                main.end(COMPILED)
        return chosen

    patches.wrap(compiler.context_class(), "__call__", _outside_mode)
    patches.wrap(compiler.evaluator(), "_callback_from_stance", choose)
    patches.wrap(compiler.trace_rules(), "check", _is_skipped)
    compiler.after_losses_backward(patches.set, guard.contained(_on_backward))


def _is_skipped(original: Callable[..., bool], made: object, /, *args: Any, **kwargs: Any) -> bool:
    """Have the compiler start where it would without us: never at our frames, and at a wrapper as at its original."""
    code = getattr(made, "__code__", made)
    if isinstance(code, CodeType) and _is_ours(code):
        return code is made or _is_skipped(original, getattr(made, "__wrapped__", code), *args, **kwargs)
    return original(made, *args, **kwargs)


def _is_ours(code: CodeType) -> bool:
    if (code.co_filename, code.co_name) == ("<string>", "__init__"):  # A dataclass's, which belongs to its caller.
        outer = itertools.dropwhile(_is_ours_by_path, (frame.f_code for frame in outward(sys._getframe())))
        code = next((each for each in outer if owner_of(each.co_filename) is not Owner.PLATFORM), code)
    return _is_ours_by_path(code)


def _is_ours_by_path(code: CodeType) -> bool:
    return code.co_filename.startswith(PACKAGE) and not code.co_filename.startswith(MAY_BE_COMPILED)


def _on_backward(losses: list[Tensor]) -> None:
    if (calls := core.of_episode(CompiledCalls)).is_running and not (is_hidden() or is_in_backward()):
        calls.on_backward(losses)


def _outside_mode(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make the compiled function pause the mode. The tape gets it as one call, to be replayed uncompiled."""
    if not compiler.is_compiled_function(compiled := original(*args, **kwargs)):
        return compiled
    function = compiler.uncompiled(compiled)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (mode := active_mode()) is None or compiler.is_switched_off():
            return compiled(*args, **kwargs)
        pop_mode()
        result, finish, has_returned = None, None, False
        try:
            finish = guard.contained(core.of_episode(CompiledCalls).begin)(function, mode.tape, args, kwargs)
            result, has_returned = compiled(*args, **kwargs), True
        finally:
            try:
                if finish:
                    guard.contained(finish)(result, has_returned)
            finally:  # `--steps` may end the run here.
                resume(mode)
        return result

    return compiler.pass_for_compiled(call, compiled)
