"""Follow what replicas assign to themselves, which their module never gets."""

import sys
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchsan.compat.internals import MODULE_CALL_CODE, MODULE_TABLES
from torchsan.probe import bus
from torchsan.probe.code.frames import Site, outward, user_caller
from torchsan.probe.dataparallel.parallel_call import ParallelCall, ReplicasReturned
from torchsan.probe.guard import contained
from torchsan.probe.patches import ABSENT, Patches
from torchsan.probe.values import same_values


@dataclass
class WriteLost:
    call: ParallelCall
    module: nn.Module
    name: str
    site: Site
    """The first assignment in the call."""
    kept: Any
    """What the module holds, or ABSENT."""
    values: list[Any]
    """What each replica ended with."""
    is_repeat: bool
    """An earlier call lost this attribute too, and nothing has set it since."""


@dataclass
class LostWriteRead:
    """The script reads, outside a forward pass, an attribute whose update was lost in a replica."""

    module: nn.Module
    name: str
    written_at: Site
    read_at: Site


class LostWrites:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._stale: dict[tuple[int, str], tuple[Any, Site]] = {}
        bus.subscribe(ReplicasReturned, self._on_return)

    def _on_return(self, returned: ReplicasReturned) -> None:
        call = returned.call
        first_sites: dict[tuple[int, str], Site] = {}
        last_values: dict[tuple[int, str], dict[int, Any]] = {}
        originals = list(call.module.modules())
        for replica in (replica for replica in call.replicas if replica.writes):
            positions = dict(zip(map(id, replica.module.modules()), range(len(originals)), strict=False))
            for write in (write for write in replica.writes if id(write.module) in positions):
                key = positions[id(write.module)], write.name
                first_sites.setdefault(key, write.site)
                last_values.setdefault(key, {})[replica.device] = write.value
        for (position, name), site in first_sites.items():
            self._lose(call, originals[position], name, site, list(last_values[position, name].values()))

    def _lose(self, call: ParallelCall, module: nn.Module, name: str, site: Site, values: list[Any]) -> None:
        kept, key = _held(module, name), (id(module), name)
        is_repeat = key in self._stale and self._stale[key][0] is kept
        bus.publish(WriteLost(call, module, name, site, kept, values, is_repeat))
        if is_repeat or all(same_values(kept, value) for value in values):
            return
        self._stale[key] = kept, site
        weakref.finalize(module, self._stale.pop, key, None)
        fallback = next((vars(owner)[name] for owner in type(module).__mro__ if name in vars(owner)), ABSENT)
        if not hasattr(fallback, "__get__"):
            self._patches.add(type(module), **{name: _Tripwire(name, fallback, self)})

    @contained
    def on_read(self, module: nn.Module, name: str) -> None:
        stale = self._stale.get((id(module), name))
        if stale and stale[0] is _held(module, name) and (site := user_caller()) and not _is_running(module):
            bus.publish(LostWriteRead(module, name, stale[1], site))


class _Tripwire:
    """A descriptor that reports each read of an attribute, and otherwise changes nothing."""

    def __init__(self, name: str, fallback: Any, listener: LostWrites) -> None:
        self._name, self._fallback, self._listener = name, fallback, listener

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        value = self._fallback
        if module is not None:
            self._listener.on_read(module, self._name)
            value = vars(module).get(self._name, value)
        if value is ABSENT:
            raise AttributeError(self._name)  # Module.__getattr__ takes over, and looks among the buffers.
        return value

    def __set__(self, module: nn.Module, value: Any) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: nn.Module) -> None:
        if vars(module).pop(self._name, ABSENT) is ABSENT:
            raise AttributeError(self._name)


def _held(module: nn.Module, name: str) -> Any:
    state = vars(module)
    tables = (state, *(state[table] for table in MODULE_TABLES))
    return next((table[name] for table in tables if name in table), ABSENT)


def _is_running(module: nn.Module) -> bool:
    calls = (frame for frame in outward(sys._getframe()) if frame.f_code is MODULE_CALL_CODE)
    return any(part is module for frame in calls for part in frame.f_locals["self"].modules())
