"""Keep track of the outermost modules that the script calls: the paths within them, and their buffers."""

import weakref
from collections.abc import Iterator

from torch import Tensor, nn

from torchsan.compat.internals import no_torch_function, own_buffers, own_parameters, version_of
from torchsan.numeric.measure import MEASURED, non_finite
from torchsan.probe.code.module_paths import paths_in
from torchsan.probe.dataparallel.parallel_call import ReplicasReturned, ReplicasStarting

ALWAYS_READ = 1 << 14
"""Buffers up to this size are read even if their version is unchanged, as BatchNorm's statistics leave it so."""


class Models:
    def __init__(self) -> None:
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._originals: dict[int, nn.Module] = {}
        self._slots: dict[tuple[int, str], weakref.ref[nn.Module]] = {}
        self._versions: dict[tuple[int, str], tuple[int, int]] = {}

    def note(self, root: nn.Module) -> None:
        if id(root) not in self._roots:
            self._roots[id(root)] = root
            self._watch_buffers(root)

    def on_replicas(self, event: ReplicasStarting | ReplicasReturned) -> None:
        call = event.call
        replicas = call.replicas if isinstance(event, ReplicasStarting) else ()
        pairs = (pair for each in replicas for pair in zip(each.module.modules(), call.module.modules(), strict=False))
        self._originals = {id(replica): original for replica, original in pairs}

    def original_of(self, module: nn.Module) -> nn.Module:
        return self._originals.get(id(module), module)

    def roots(self) -> list[nn.Module]:
        return list(self._roots.values())

    def parameters(self) -> list[Tensor]:
        return list({id(each): each for root in self._roots.values() for each in root.parameters()}.values())

    def changing_buffers(self) -> list[Tensor]:
        buffers: list[Tensor] = []
        for slot, reference in list(self._slots.items()):
            module, name = reference(), slot[1]
            buffers_of_module = {} if module is None else own_buffers(module)  # TorchScript's has no `get`.
            if name not in buffers_of_module or (buffer := buffers_of_module[name]) is None:
                del self._slots[slot]
            elif buffer.numel() <= ALWAYS_READ or self._has_changed(slot, buffer):
                buffers.append(buffer)
        return buffers

    def stop_watching(self, buffer: Tensor) -> None:
        for _, module, name in self.holders_of(buffer):
            self._slots.pop((id(module), name), None)

    def path_of(self, module: nn.Module) -> str:
        """Return the module's longest path, such as "blocks.0". An outermost module has an empty one."""
        return max((path for path, each in self._named_modules() if each is module), key=len, default="")

    def holders_of(self, tensor: Tensor) -> Iterator[tuple[str, nn.Module, str]]:
        """Yield the tensor's full name, the module and the attribute's name, for each module that holds it."""
        for path, module in sorted(self._named_modules(), key=lambda named: -len(named[0])):
            for name, held in (*own_parameters(module).items(), *own_buffers(module).items()):
                if held is tensor:
                    yield f"{path}.{name}" if path else name, module, name

    def _named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for root in list(self._roots.values()):
            yield from paths_in(root, unwrap=True)

    def _watch_buffers(self, root: nn.Module) -> None:
        """Watch the model's buffers. Skip those that are non-finite from the start: masks, or best values so far."""
        with no_torch_function():
            slots = [
                (module, name, buffer)
                for module in root.modules()
                if type(module).__module__ != nn.MSELoss.__module__  # A loss may be made anew in each step.
                for name, buffer in own_buffers(module).items()
                if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.dtype in MEASURED
            ]
        deliberate = set(map(id, non_finite([buffer for _, _, buffer in slots])))
        self._slots |= {(id(module), name): weakref.ref(module) for module, name, b in slots if id(b) not in deliberate}

    def _has_changed(self, slot: tuple[int, str], buffer: Tensor) -> bool:
        version = id(buffer), 0 if buffer.is_inference() else version_of(buffer)
        has_changed, self._versions[slot] = self._versions.get(slot) != version, version
        return has_changed
