"""Which line put each RNN into `eval()`. cuDNN then keeps nothing for a backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from torchsan.probe.frames import Stack, user_stack
from torchsan.probe.patches import Patches
from torchsan.probe.scene import Scene

_set_to_eval: weakref.WeakKeyDictionary[nn.RNNBase, Stack] = weakref.WeakKeyDictionary()


def install(patches: Patches) -> None:
    patches.wrap(nn.RNNBase, "train", _train)
    patches.on_undo(_set_to_eval.clear)


def _train(original: Callable[..., Any], rnn: nn.RNNBase, mode: bool = True) -> Any:
    _set_to_eval.pop(rnn, None)
    if not mode:
        _set_to_eval[rnn] = user_stack()
    return original(rnn, mode)


def latest_eval() -> Stack:
    """Of the RNNs that are still in that mode."""
    return next(reversed(list(_set_to_eval.values())), ())


def eval_of_running_rnn() -> Stack:
    """A replica or a copy has inherited its mode, most likely from the latest."""
    return next((_set_to_eval[rnn] for rnn in Scene.here().selves(nn.RNNBase) if rnn in _set_to_eval), latest_eval())
