"""Take out what differs between N GPUs and one in a correct program: noise, batch statistics and half precision."""

import functools
import math
import os
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsan.compat.dispatcher import Kernel, KeySet, Operator
from torchsan.compat.interception import Unobserved
from torchsan.compat.internals import BatchNorm
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.loop import Batch, BatchRequested, BeforeUpdate
from torchsan.probe.loop import optimizers, progress
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_among
from torchsan.stored.files import raise_flag
from torchsan.tracing.order import STEADIED, UNCLIPPED, WIDENED, Order, Role

HALF = (torch.float16, torch.bfloat16)
GOLDEN = (math.sqrt(5) - 1) / 2


class _Thread(threading.local):
    is_collating = False


thread = _Thread()


class Steadiness:
    def __init__(self) -> None:
        self.has_batch = self.has_half = False
        self.left_random: tuple[str, Stack] | None = None
        """A source of noise that could not be taken out."""
        self.flag = functools.cache(lambda name: raise_flag(core.of_probe(Order).path(name)))
        self._host_states = ""

    @bus.on(Batch)
    def on_batch(self, _: Batch) -> None:
        self.has_batch, self._host_states = True, _host_states()

    @bus.on(BatchRequested, BeforeUpdate)
    def on_batch_used(self, _: object) -> None:
        if self._host_states not in ("", _host_states()):
            self.left_random = "`random` or `numpy.random`", ()
        self._host_states = ""

    @property
    def is_noise(self) -> bool:
        """Whether a draw is noise in a step. Others make weights, samples and their order, which are copied."""
        if thread.is_collating:
            return True
        if progress.thread.is_loading or torch.utils.data.get_worker_info():
            return False
        return progress.thread.is_in_model or (self.has_batch and bool(optimizers.all_optimizers()))


def _host_states() -> str:
    numpy = sys.modules.get("numpy.random")
    _, key, position, *_ = numpy.get_state() if numpy else ("", [0], 0)
    return f"{hash(random.getstate())} {key[0]} {position}"


def install(patches: Patches) -> None:
    bus.attach(Steadiness)
    patches.unguarded().wrap(torch, "batch_norm", _batch_norm)
    patches.unguarded().wrap(nn.utils, "clip_grad_norm_", _clip)
    patches.set(nn.SyncBatchNorm, forward=vars(BatchNorm)["forward"])


def _clip(original: Callable[..., Tensor], /, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Tensor:
    """Lift the limit in the last step. It would hide a wrong factor until the gradients have shrunk below it."""
    order = core.of_probe(Order)
    if 0 < core.steps_done() == order.steps - 1 and max_norm != math.inf:
        if order.role == Role.MANY:
            raise_flag(order.path(UNCLIPPED))
        if os.path.exists(order.path(UNCLIPPED)):  # Ranks with shards may clip by other means.
            max_norm = math.inf
    return original(parameters, max_norm, *args, **kwargs)


def _batch_norm(original: Callable[..., Tensor], /, x: Tensor, *rest: Any) -> Tensor:
    """Normalise each sample by itself. The running statistics of a new model would let a deep one overflow."""
    weight, bias, _, _, is_training, _, epsilon, _ = rest
    if not is_training:
        return original(x, *rest)
    core.of_episode(Steadiness).flag(STEADIED)
    return F.group_norm(x, 1, weight, bias, epsilon)


def run(operator: Operator, kernel: Kernel, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    steadiness = core.of_episode(Steadiness)
    if kwargs.get("dtype") in HALF and core.of_probe(Order).widens:
        kwargs["dtype"] = torch.float32
        steadiness.flag(STEADIED)
        steadiness.flag(WIDENED)
    result = kernel(keys, *args, **kwargs)
    steadiness.has_half |= type(result) is Tensor and result.dtype in HALF
    if operator.is_random and steadiness.is_noise and "attention" not in operator.packet:
        drawn = tensors_among([result])[0]
        if drawn.numel() and not isinstance(drawn, nn.Parameter):
            with Unobserved():
                steady = _steady(operator.packet.removesuffix("_like").rstrip("_"), operator.bound(args, kwargs), drawn)
                if steady is None:
                    steadiness.left_random = f"`{operator.packet}`", user_stack()
                else:
                    drawn.copy_(steady)
                if operator.packet == "native_dropout":
                    result[1].fill_(True)
            steadiness.flag(STEADIED)
    return result


def _steady(name: str, given: dict[str, Any], drawn: Tensor) -> Tensor | None:
    """Return what stands in for a draw. It varies only along the last dimension, so every sample gets the same."""
    share = (torch.arange(drawn.shape[-1] if drawn.dim() > 1 else 1, device="cpu") * GOLDEN + 0.6) % 1
    share = share.clamp(0.01, 0.99) if drawn.dim() else share[0]
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    steady: Tensor | None = None
    match name:
        case "rand" | "uniform":
            steady = low + share * ((1 if high is None else high) - low)
        case "randn" | "normal":
            steady = given.get("mean", 0) + given.get("std", 1) * torch.special.ndtri(share)
        case "randint" | "random":
            steady = drawn if high is None else low + (share * (high - low)).floor()  # Without bounds it is a seed.
        case "bernoulli":  # Dropout keeps everything, since its last dimension may be split between ranks.
            chance = given.get("p", given["self"])
            steady = share < chance if isinstance(chance, Tensor) else torch.ones_like(drawn)
        case "native_dropout":
            steady = drawn if given["train"] is False else given["input"] / ((1 - given["p"]) or math.inf)
        case "exponential":
            steady = -share.log() / given["lambd"]
        case "multinomial":
            steady = given["self"].argsort(dim=-1, descending=True)[..., : drawn.shape[-1]]
            steady = steady[..., :1] if given["replacement"] else steady
        case "randperm":
            steady = drawn if given.get("generator") else drawn.sort().values
    return steady
