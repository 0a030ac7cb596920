"""Each GPU has a random stream of its own, which differs from the CPU's for the same seed.

As on CUDA, a generator's state is a seed and an offset, so states saved on real GPUs load here. The numbers that follow
from them are not CUDA's.
"""

import contextlib
import hashlib
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from torchsan.compat.dispatcher import C
from torchsan.compat.gpus import address_of
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_caller, user_stack
from torchsan.probe.core import of_probe
from torchsan.probe.events.faults import NeedsCpu, WrongGenerator, refuse
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import ANYWHERE, CPU, Origin, origin_of
from torchsan.virtual.machine.devices import Device, Machine, make_device
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.stand_ins import stand_in

RealGenerator = torch.Generator
STATE = struct.Struct("<QQ")
DEFAULT_SEED = 67280421310721
OFFSET_STEP = 4

# A kernel is handed a new Python object for a generator, so we find ours by address. Generators outlive a probe.
_known: "weakref.WeakValueDictionary[int, HostGenerator]" = weakref.WeakValueDictionary()
_host_lock = threading.RLock()


class HostGenerator(RealGenerator):
    created: Stack = ()

    def __init__(self) -> None:
        _known[address_of(self)] = self

    def set_state(self, new_state: torch.Tensor) -> Self:
        super().set_state(_on_host(new_state))
        return self


class CudaGenerator(HostGenerator):
    device = Device("cuda")
    _seed, _offset = DEFAULT_SEED, 0

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)  # It checks the range, and wraps negative seeds.
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Self:
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.tensor(list(STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> Self:
        if _on_host(new_state).dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() != STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = STATE.unpack(bytes(new_state.tolist()))
        return self

    def clone_state(self) -> "CudaGenerator":
        return _cuda_generator(self.device, self._seed, self._offset)

    def __reduce__(self) -> Any:
        return torch.Generator, (self.device,), (self._seed, self._offset, self.get_state())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._seed, self._offset = state[:2]

    def next_seed(self) -> int:
        digest = hashlib.blake2b(STATE.pack(self._seed, self._offset), digest_size=4).digest()
        self._offset += OFFSET_STEP
        return int.from_bytes(digest)


def _cuda_generator(device: Device, seed: int = DEFAULT_SEED, offset: int = 0) -> CudaGenerator:
    generator = CudaGenerator()
    generator.device = device
    return generator.manual_seed(seed).set_offset(offset)


def _make_generator(device: Any = "cpu") -> torch.Generator:
    device = make_device(device)
    if device.type not in ("cpu", "cuda"):
        return RealGenerator(device)
    generator = _cuda_generator(device) if device.type == "cuda" else HostGenerator()
    generator.created = user_stack() if user_caller() else ()
    return generator


def _on_host(state: torch.Tensor) -> torch.Tensor:
    if isinstance(state, torch.Tensor) and origin_of(state).place >= 0:
        refuse(NeedsCpu(TypeError("RNG state must be a torch.ByteTensor"), "a generator's state", state))
    return state


def draw(call: OperatorCall, origin: Origin) -> Any:
    arguments = call.arguments()
    if (given := arguments.get("generator")) is not None:
        return _draw_from(given, call, origin)
    if origin.device == CPU:
        with _host_lock:
            return call.run()
    if arguments.get("dropout_p") == 0 or call.operator.packet.endswith("_backward"):
        return call.run()  # Attention draws only for its dropout, and its backward kernel is given the seed.
    if "generator" in list(arguments)[len(call.args) :]:
        return call._replace(kwargs={**call.kwargs, "generator": next_draw(origin.device)}).run()
    with borrowed_from_host(_next_seed(origin.device)):  # This overload takes no generator.
        return call.run()


def next_draw(gpu: int) -> torch.Generator:
    """Return a generator of the CPU's for one draw from a GPU's stream."""
    return RealGenerator().manual_seed(_next_seed(gpu))


def _next_seed(gpu: int) -> int:
    seed: int = torch.cuda.default_generators[gpu].next_seed()  # type: ignore[attr-defined]
    return seed


@contextlib.contextmanager
def borrowed_from_host(seed: int) -> Iterator[None]:
    """Seed the CPU's own generator for the block, and put its state back afterwards."""
    with _host_lock:
        saved = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(saved)


def _draw_from(given: Any, call: OperatorCall, origin: Origin) -> Any:
    generator = _known.get(address_of(given), given)
    expected, found = "cpu" if origin.place == CPU else "cuda", generator.device.type
    if origin.place != ANYWHERE and expected != found:
        error = RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")
        refuse(
            WrongGenerator(
                error, expected, found, getattr(generator, "created", ()), of_probe(Machine).default_device_set
            )
        )
    if isinstance(generator, CudaGenerator):
        RealGenerator.manual_seed(generator, generator.next_seed())
    return call.run()


def _set_rng_state(original: Callable[..., None], new_state: torch.Tensor) -> None:
    original(_on_host(new_state))


def _renew_lock() -> None:
    global _host_lock
    _host_lock = threading.RLock()


def install(patches: Patches) -> None:
    core.current.after_fork.append(_renew_lock)
    count = of_probe(Machine).physical
    defaults = [_cuda_generator(Device("cuda", i), int.from_bytes(os.urandom(6))) for i in range(count)]
    patches.set(torch.cuda, default_generators=tuple(defaults))
    patches.add(C, _accelerator_getDefaultGenerator=defaults.__getitem__)
    generator = stand_in(RealGenerator, _make_generator)
    for module in torch, C:  # A pickle names the second.
        patches.set(module, Generator=generator)
    for module in torch, torch.random:
        patches.wrap(module, "set_rng_state", _set_rng_state)
