"""Observe the calls of compiled code from outside. The compiler must not see our mode, and we see nothing within."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from torchsan.compat import compiler
from torchsan.compat.internals import is_in_backward, no_torch_function, version_of
from torchsan.compat.modes import mode_at, mode_count, pop_mode
from torchsan.probe import bus, core, guard
from torchsan.probe.events.loop import BeforeCompiledUpdate, CompiledBackwardEnded, CompiledStep, CompiledTrainingEnded
from torchsan.probe.events.program import Unchecked
from torchsan.probe.loop.function_mode import COMPILED, FunctionMode, MainMode, active_mode, resume
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.loop.progress import Progress, is_hidden
from torchsan.probe.patches import Patches

STEPS_UNSEEN = (
    "an optimizer steps inside compiled code, which the checks of training, memory and replicas cannot follow; "
    "run with TORCH_COMPILE_DISABLE=1 to have them"
)


class CompiledCalls:
    """Counts the optimizer steps within compiled code. They publish nothing, and show only in the weights."""

    def __init__(self) -> None:
        self.is_running = False
        self._passes = 0
        self._step_of_pass = -1
        self._updates: dict[int, bool] = {}
        """By a function's id: whether it has ever updated the weights."""

    def on_backward(self, losses: list[Tensor]) -> None:
        self._passes, self._step_of_pass = self._passes + 1, core.step_number()
        bus.publish(CompiledBackwardEnded(losses))

    def begin(self, function: Any, tape: Any, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """Note the state before a call. Return the function that takes its result."""
        episode, progress = core.current.episode, core.of_episode(Progress)
        if may_update := self._has_gradients() and self._updates.get(id(function), True):
            bus.publish(BeforeCompiledUpdate())
        passes, steps, versions = self._passes, episode.steps, {each: _versions(each) for each in all_optimizers()}
        finish_taping = tape and tape.prepare_compiled(function, args, kwargs)
        self.is_running = True

        def finish(result: Any) -> None:
            self.is_running = False
            has_passed, could_step = self._passes != passes, self._has_gradients() and episode.steps == steps
            stepped = sum(_has_changed(*each) for each in versions.items()) if could_step else 0
            if finish_taping:
                finish_taping(result, is_update=bool(stepped))
            if may_update or stepped:
                self._updates[id(function)] = self._updates.get(id(function), False) or bool(stepped)
            if may_update or has_passed or stepped:
                bus.publish(CompiledTrainingEnded(has_used_gradients=has_passed or bool(stepped)))
            if has_passed or stepped:
                progress.end_step()
            for _ in range(stepped):
                episode.compiled_steps += 1
                bus.publish(Unchecked(STEPS_UNSEEN))
                bus.publish(CompiledStep())

        return finish

    def _has_gradients(self) -> bool:
        """Whether a backward pass has run since the last step."""
        return core.of_episode(Progress).passes_in_step > 0 or self._step_of_pass == core.step_number()


def ends_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the first and the last weight that the optimizer trains. To look at all would slow each compiled block."""

    def first_trained(weights: Iterable[Tensor]) -> Tensor | None:
        return next((weight for weight in weights if weight.requires_grad and weight.is_leaf), None)

    weights = parameters_of(optimizer)
    with no_torch_function():
        return [end for end in (first_trained(weights), first_trained(reversed(weights))) if end is not None]


def _versions(optimizer: Optimizer) -> list[int]:
    with no_torch_function():
        return list(map(version_of, ends_of(optimizer)))


def _has_changed(optimizer: Optimizer, versions: list[int]) -> bool:
    """Whether the weights at both ends have changed. One alone may be an embedding with `max_norm`."""
    return bool(versions) and all(now != then for now, then in zip(_versions(optimizer), versions, strict=False))


def install(patches: Patches) -> None:
    prepare = functools.cache(lambda: _watch_compiled_calls(patches))
    patches.wrap(torch, "compile", functools.partial(_compile, prepare))


def _compile(prepare: Callable[[], None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    prepare()
    return original(*args, **kwargs)


def _watch_compiled_calls(patches: Patches) -> None:
    """Keep the mode from the compiler: pause it around each compiled call, or end it where that has not worked."""

    def choose(original: Callable[[Any], Any], callback: Any) -> Any:
        if (chosen := original(callback)) and not (main := core.of_episode(MainMode)).mode.has_ended:
            main.mode.has_gaps = True
            if any(type(mode_at(position)) is FunctionMode for position in range(mode_count())):
                main.end(COMPILED)
        return chosen

    patches.wrap(compiler.context_class(), "__call__", _outside_mode)
    patches.wrap(compiler.evaluator(), "_callback_from_stance", choose)
    compiler.after_losses_backward(patches.set, guard.contained(_on_backward))


def _on_backward(losses: list[Tensor]) -> None:
    if (calls := core.of_episode(CompiledCalls)).is_running and not (is_hidden() or is_in_backward()):
        calls.on_backward(losses)


def _outside_mode(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make the compiled function pause the mode. The tape gets it as one call, to be replayed uncompiled."""
    if not compiler.is_compiled_function(compiled := original(*args, **kwargs)):
        return compiled
    function = compiler.uncompiled(compiled)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not mode_count() or (mode := active_mode()) is None or compiler.is_forced_eager():
            return compiled(*args, **kwargs)
        pop_mode()
        result = finish = None
        try:
            finish = guard.contained(core.of_episode(CompiledCalls).begin)(function, mode.tape, args, kwargs)
            result = compiled(*args, **kwargs)
        finally:
            try:
                if finish:
                    guard.contained(finish)(result)
            finally:  # `--steps` may end the run here.
                resume(mode)
        return result

    return compiler.pass_for_compiled(call, compiled)
