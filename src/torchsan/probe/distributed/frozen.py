"""Log fingerprints of the weights that no optimizer trains, such as a teacher's, from two steps that use them."""

import functools
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.compat.internals import is_flat_shard
from torchsan.probe import bus, core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.core import When
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.fingerprints import can_read, hand_in_fingerprints
from torchsan.probe.distributed.replicas import Replicas
from torchsan.probe.distributed.shards import Shards
from torchsan.probe.events.loop import ModelCall
from torchsan.probe.loop.constructions import built_at
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.tensors.origins import PLAIN_TYPES, storage_of


class _FirstCall(NamedTuple):
    name: str
    step: int
    digests: dict[str, str]


class Frozen:
    def __init__(self) -> None:
        self._first = WeakIdKeyDictionary()
        """Each module's `_FirstCall`, or None once it is logged."""

    @bus.on(ModelCall, when=When.SAMPLED)
    def on_call(self, call: ModelCall) -> None:
        me, module, step = rank.current(), call.module, core.steps_done()
        replicas = core.of_probe(Replicas)
        # Where ranks exchange activations, the module may be a shard.
        if me is None or me.world == 1 or replicas.shares_activations or not can_read():
            return
        group = core.of_episode(Shards).group if replicas.group is None else replicas.group
        if module not in self._first:
            tensors, digests = _untrained(module), dict[str, str]()
            name = me.new_name(type(module).__name__, user_stack()) if tensors else ""
            self._first[module] = _FirstCall(name, step, digests) if tensors else None
            paths = list(tensors)
            hand_in_fingerprints([*tensors.values()], lambda each: digests.update(zip(paths, each, strict=True)))
        elif (first := self._first[module]) and first.step < step and group is not None:
            self._first[module], tensors = None, _untrained(module)
            facts = {
                path: (t.numel(), isinstance(t, nn.Parameter) and not t.requires_grad) for path, t in tensors.items()
            }
            built = built_at(module.module if isinstance(module, DistributedDataParallel) else module)
            name = f"{first.name}:{first.step}:{step}"
            share = functools.partial(me.share, group, "frozen", name, cause=built, symptom=user_stack())
            hand_in_fingerprints([*tensors.values()], lambda each: share(_lasting(facts, first.digests, each)))


def _untrained(module: nn.Module) -> dict[str, Tensor]:
    trained = set(map(id, parameters_of(*all_optimizers())))
    ignored = module.parameters_to_ignore if isinstance(module, DistributedDataParallel) else ()
    return {
        path: tensor
        for path, tensor in (*module.named_parameters(), *module.named_buffers())
        if type(tensor) in PLAIN_TYPES and tensor.is_floating_point() and tensor.numel() > 1
        if id(tensor) not in trained and path.removeprefix("module.") not in ignored and not is_flat_shard(tensor)
        if (storage := storage_of(tensor)) is not None and storage.nbytes()  # Offloading may have freed it.
    }


def _lasting(facts: dict[str, tuple[int, bool]], before: dict[str, str], digests: list[str]) -> dict[str, list[object]]:
    """Each tensor's size and two digests. One that changed counts only if it is a frozen parameter."""
    return {
        path: [size, before[path], digest]
        for (path, (size, is_frozen)), digest in zip(facts.items(), digests, strict=True)
        if path in before and (is_frozen or before[path] == digest)
    }
