"""Which line put each RNN into `eval()`. cuDNN then keeps nothing for a backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.patches import Patches


class _SetToEval(weakref.WeakKeyDictionary[nn.RNNBase, Stack]):
    pass


def install(patches: Patches) -> None:
    patches.wrap(nn.RNNBase, "train", _train)


def _train(original: Callable[..., Any], rnn: nn.RNNBase, mode: bool = True) -> Any:
    core.of_probe(_SetToEval).pop(rnn, None)
    if not mode:
        core.of_probe(_SetToEval)[rnn] = user_stack()
    return original(rnn, mode)


def latest_eval() -> Stack:
    """Return the latest call of `eval()` among the RNNs that are still in that mode."""
    return next(reversed(list(core.of_probe(_SetToEval).values())), ())


def eval_of_running_rnn() -> Stack:
    """Return where the running RNN was put into `eval()`. For a replica or a copy, guess the latest call."""
    return next(filter(None, map(core.of_probe(_SetToEval).get, Scene.here().selves(nn.RNNBase))), latest_eval())
