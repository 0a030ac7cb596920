"""Tape a compiled function as one call, to be replayed uncompiled. One that trains is replayed up to its `backward`."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan.compat.internals import no_torch_function, version_of
from torchsan.numeric.tape import call_state
from torchsan.numeric.tape.calls import Tapes
from torchsan.numeric.tape.whole import WholeModule
from torchsan.probe.loop.function_mode import COMPILED
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.patches import Patches


class CompiledCall:
    """One running call. The tape is suspended until it ends."""

    def __init__(self, tapes: Tapes, record: Callable[..., None], function: Any, args: Any, kwargs: Any) -> None:
        self._passes = 0
        self._tapes, self._tape, self._function = tapes, tapes.current, function
        self._training, randomness = _state_of_training(), call_state.randomness()
        name, tapes.obstacle = getattr(function, "__name__", type(function).__name__), COMPILED
        self._record = lambda stand_in, result: record(stand_in, name, args, kwargs, result, randomness)

    def end_at_backward(self, losses: list[Tensor]) -> bool:
        """Tape the call as far as it has come, if a replay can get there."""
        self._passes += 1
        if self._passes > 1 or isinstance(self._function, nn.Module) or not self._is_untouched():
            self._tapes.obstacle = self._tapes.obstacle or COMPILED
            return False
        self._tapes.obstacle, start = None, UpToBackward(self._function)
        self._record(WholeModule(lambda: start, was_training=True), losses)
        return True

    def end(self, result: Any, is_update: bool) -> bool:
        """Tape the call, unless it is an update. Return False if to run it again would train, or call other ranks."""
        if self._passes:
            return self._tapes.obstacle is None
        if not self._is_untouched() or not (is_update or self._training == _state_of_training()):
            return False
        self._tapes.obstacle, function = None, self._function
        if not is_update:
            is_module = isinstance(function, nn.Module)
            self._record(WholeModule(weakref.ref(function), function.training) if is_module else function, result)
        return True

    def _is_untouched(self) -> bool:
        return self._tapes.obstacle == COMPILED and self._tapes.current is self._tape and not self._tapes.is_sharded


class BackwardReached(BaseException):
    """Passes the script's `except Exception`."""


class UpToBackward(nn.Module):
    """Runs a training step without clearing any gradient, and returns the losses in the place of the backward pass."""

    def __init__(self, step: Callable[..., object]) -> None:
        super().__init__()
        self.step = step

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        def stop(tensors: Any, *_: object, **__: object) -> NoReturn:
            raise BackwardReached(*([tensors] if isinstance(tensors, Tensor) else tensors))

        patches, gradients = Patches(), [(each, each.grad) for each in parameters_of(*all_optimizers()) if each.is_leaf]
        patches.set(torch.autograd, backward=stop)
        for owner in Optimizer, nn.Module:
            patches.set(owner, zero_grad=lambda *_, **__: None)
        try:
            self.step(*args, **kwargs)
        except BackwardReached as reached:
            return list(reached.args)
        finally:
            patches.undo()
            with no_torch_function():
                for weight, gradient in gradients:
                    weight.grad = gradient
        raise RuntimeError("the step has taken another path")


def _state_of_training() -> list[object]:
    """Return what a backward pass or an update changes, for a weight at either end. Compiled, they publish nothing."""
    with no_torch_function():
        trained = [weight for weight in parameters_of(*all_optimizers()) if weight.requires_grad and weight.is_leaf]
        tensors = [each for weight in (*trained[:1], *trained[-1:]) for each in (weight, weight.grad)]
        return [None if each is None else (id(each), version_of(each)) for each in tensors]
