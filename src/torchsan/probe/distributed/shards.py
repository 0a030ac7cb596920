"""Log the factor by which each shard of a gradient is scaled between `backward` and the update."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.internals import TensorBase, contents_of, foreach_norm, is_flat_shard, no_torch_function
from torchsan.probe import bus, core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.core import When
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.fingerprints import can_read, hand_in
from torchsan.probe.events.loop import BackwardEnded, BeforeUpdate
from torchsan.probe.events.program import Collective
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.tensors import edits
from torchsan.probe.tensors.origins import PLAIN_TYPES

LEAST_ELEMENTS, ROUNDING = 4, 0.01
Norms = dict[int, tuple[float, float]]
"""By a parameter's id, the length and the largest magnitude of its gradient's shard."""


class Shards:
    def __init__(self) -> None:
        self.group: int | None = None
        """The group among which FSDP divides the gradients."""
        self._before: Norms = {}
        self._step = -1

    @bus.on(Collective)
    def on_collective(self, collective: Collective) -> None:
        if collective.role == "fsdp" and collective.operation.startswith("reduce_scatter"):
            self.group, core.current.tracks_edits = collective.group, True

    @bus.on(BackwardEnded, when=When.SAMPLED)
    def on_gradients(self, _: BackwardEnded) -> None:
        if self.group is not None and can_read() and not core.current.options.full_size:
            self._before, self._step = {}, core.steps_done()
            _measure(_shards_of(parameters_of(*all_optimizers())), self._before.update)

    @bus.on(BeforeUpdate, when=When.SAMPLED)
    def on_update(self, update: BeforeUpdate) -> None:
        if (me := rank.current()) is None or self.group is None or self._step != core.steps_done():
            return
        parameters, before, step = parameters_of(update.optimizer), self._before, user_stack()
        shards, keys = _shards_of(parameters), list(map(id, parameters))
        edit = next(filter(None, list(map(edits.take_edit, shards.values()))), ())
        share = functools.partial(me.share, self.group, "scaling", str(self._step), cause=edit, symptom=step)
        _measure(shards, lambda after: share(_factors(keys, before, after)))


def _shards_of(parameters: list[Tensor]) -> dict[int, Tensor]:
    shards = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            for shard in [gradient] if is_flat_shard(parameter) else contents_of(gradient)[:1]:
                if type(shard) in PLAIN_TYPES and shard.is_floating_point() and shard.numel() >= LEAST_ELEMENTS:
                    shards[id(parameter)] = shard
    return shards


def _measure(shards: dict[int, Tensor], receiver: Callable[[Norms], object]) -> None:
    tensors, keys = list(shards.values()), list(shards)
    with torch.no_grad(), no_torch_function(), dispatcher.excluded(dispatcher.INNER):
        if len(set(map(TensorBase.get_device, tensors))) != 1:
            return
        vectors = [torch.stack(foreach_norm(tensors, order)).double() for order in (2, math.inf)]
    hand_in(vectors, lambda norms: receiver({key: (norms[at], norms[at + len(keys)]) for at, key in enumerate(keys)}))


def _factors(keys: list[int], before: Norms, after: Norms) -> dict[str, float]:
    """The factors, by the parameter's position. Clamping and noise change the two norms unequally, and have none."""
    factors = {}
    for position, key in enumerate(keys):
        if key in before and key in after and all(0 < norm < math.inf for norm in (*before[key], *after[key])):
            of_length, of_largest = (new / old for old, new in zip(before[key], after[key], strict=True))
            if math.isclose(of_length, of_largest, rel_tol=ROUNDING):
                factors[str(position)] = of_length
    return factors
