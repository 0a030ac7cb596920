"""Remember what DDP knew of each model when it wrapped it."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.rank import Rank
from torchsan.probe.patches import Patches
from torchsan.probe.tensors import edits


@dataclass(eq=False)
class Wrapped:
    module: weakref.ref[nn.Module]
    rank: Rank
    group: int
    name: str
    stack: Stack
    synchronised: set[int]
    frozen: set[int]
    ignored: set[int]
    fed: int = 0

    @functools.cached_property
    def methods(self) -> set[object]:
        module = self.module()
        kinds = {kind for part in (module.modules() if module is not None else ()) for kind in type(part).__mro__}
        return {getattr(member, "__code__", None) for kind in kinds for member in vars(kind).values()}


class _Wrappers(weakref.WeakKeyDictionary[DistributedDataParallel, Wrapped]):
    pass


def wrapped_by(ddp: DistributedDataParallel) -> Wrapped | None:
    return core.of_probe(_Wrappers).get(ddp)


def all_wrapped() -> list[Wrapped]:
    """Return the models whose wrappers are alive, the latest first."""
    return [*core.of_probe(_Wrappers).values()][::-1]


def install(patches: Patches) -> None:
    patches.wrap(DistributedDataParallel, "__init__", _wrap)


def _wrap(original: Callable[..., None], ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    # The group must be freed after the reducer. The reducer would keep the GIL while it joins gloo's threads, and
    # those need it to free the tensors that we have seen.
    vars(ddp)["process_group"] = vars(ddp).pop("process_group")
    me = rank.current()
    if me is None or (group := me.group_id(ddp.process_group.group_name)) is None:
        return
    named, stack = dict(ddp.module.named_parameters()), user_stack()
    ignored = {id(p) for name, p in named.items() if name in ddp.parameters_to_ignore}
    frozen = {id(p) for p in named.values() if not p.requires_grad}
    known = set(map(id, named.values())) - ignored - frozen
    model = Wrapped(weakref.ref(ddp.module), me, group, me.new_name("ddp", stack), stack, known, frozen, ignored)
    core.of_probe(_Wrappers)[ddp] = model
    for parameter in named.values():
        edits.take_edit(parameter)  # DDP has just made them equal.
    core.current.tracks_edits = "replica" not in core.current.options.disable
