"""A strict stand-in for real CUDA, on which torchsan takes the path that it takes on real GPUs.

It is the virtual GPUs, beneath a probe that knows nothing of them. It counts every wait, and fails on any use after a
fork or a device-side assert and on any wait in a capture. Each such misuse is also written down, since torchsan would
keep the error from the script.
"""

import contextlib
import functools
import importlib
import os
import pkgutil
import sys
import weakref
from unittest import mock

import torch

from torchsan import probe, virtual
from torchsan.checks import all_checks
from torchsan.compat import dispatcher
from torchsan.compat.internals import TensorBase, no_torch_function
from torchsan.config import ProbeOptions
from torchsan.probe import bus
from torchsan.probe.core import Probe
from torchsan.probe.events import faults, gpu
from torchsan.probe.operators import Operators
from torchsan.probe.tensors import origins
from torchsan.probe.values import tensors_among
from torchsan.runlog import EventWriter, RunDirectory
from torchsan.virtual.machine.devices import Machine
from torchsan.virtual.machine.generators import CudaGenerator

WAITING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "unique")


class StrictCuda:
    def __init__(self, folder):
        self.waits, self.captured = 0, []
        self.is_capturing = self.is_lost = self._has_said_lost = False
        self._pid, self._misuses = os.getpid(), folder / "misuses.txt"
        self._misuses.touch()

    @property
    def misuses(self):
        """What was done that CUDA forbids, in any process."""
        return self._misuses.read_text().splitlines()

    def use(self, what):
        if os.getpid() != self._pid:
            self._fail(f"{what} after a fork", "CUDA error: initialization error")
        if self.is_lost and not self._has_said_lost:  # Kernels run ahead, so nobody could know.
            self._has_said_lost = True
            raise torch.AcceleratorError(faults.DEVICE_ASSERT)
        if self.is_lost:
            self._fail(f"{what} after an assert", faults.DEVICE_ASSERT)

    def wait(self, what):
        self.use(what)
        self.waits += 1
        if self.is_capturing:
            self._fail(f"{what} in a capture", "CUDA error: operation not permitted when stream is capturing")

    def _fail(self, misuse, message):
        with self._misuses.open("a") as file:
            print(misuse, file=file)
        raise torch.AcceleratorError(message)

    def install(self, patches, operators):
        operators.listen([*operators.kernels, "aten::_local_scalar_dense"], self._surround_kernel)
        for name in "tolist", "cpu":
            patches.wrap(torch.Tensor, name, functools.partial(self._read, name))
        patches.wrap(torch.cuda, "synchronize", lambda original, *args: self.wait("synchronize"))
        patches.wrap(torch.Tensor, "pin_memory", self._pin)
        patches.wrap(CudaGenerator, "get_offset", lambda original, self_: self.use("get_offset") or original(self_))
        patches.set(faults, report_fault=functools.partial(self._report_fault, faults.report_fault))
        patches.set(
            torch.cuda,
            is_current_stream_capturing=lambda: self.use("asking about a capture") or self.is_capturing,
            CUDAGraph=self._graph_class(),
            graph=_capturing,
        )
        patches.add(torch.accelerator, Graph=self._graph_class())

    def _surround_kernel(self, name, kernel):
        packet = name.removeprefix("aten::").partition(".")[0]

        def run(keys, /, *args, **kwargs):
            if any(origins.origin_of(tensor).place >= 0 for tensor in tensors_among(args)):
                (self.wait if packet in WAITING_OPERATORS else self.use)(packet)
                self.captured += [packet] * self.is_capturing
            return kernel(keys, *args, **kwargs)

        return run

    def _read(self, name, original, tensor, /, *args, **kwargs):
        with no_torch_function():
            if tensor.is_cuda and not _is_inside_read():
                self.wait(name)
        return original(tensor, *args, **kwargs)

    def _pin(self, original, tensor, /, *args):
        pinned = original(tensor, *args)
        weakref.finalize(pinned.untyped_storage(), self._free_pinned).atexit = False
        return pinned

    def _free_pinned(self):
        if os.getpid() != self._pid:
            self.use("freeing pinned memory")

    def _report_fault(self, report, fault):
        """Real CUDA only raises, and tells no listener."""
        if isinstance(fault, faults.Failure):
            return report(fault)
        if faults.DEVICE_ASSERT in str(fault.error):
            self.is_lost = self._has_said_lost = True
        return False

    def _graph_class(cuda):
        class Graph:
            """The captured work runs once, as it is captured."""

            def capture_begin(self):
                cuda.is_capturing = True

            def capture_end(self):
                cuda.is_capturing = False

            def replay(self):
                cuda.use("replay")

        return Graph


@contextlib.contextmanager
def _capturing(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _is_inside_read():
    """Whether a function mode is making again a call that has been counted."""
    return sys._getframe(3).f_code.co_name == "__torch_function__"


def _is_emulating(depth=2):
    return sys._getframe(depth).f_globals["__name__"].startswith("torchsan.virtual")


class _TensorBase:
    """Tells where a tensor is, as `TensorBase` does on real GPUs."""

    def __getattr__(self, name):
        return _PLACES.get(name) or getattr(TensorBase, name)


def _device_of(tensor):
    return origins.origin_of(tensor).device


_PLACES = {
    "get_device": _device_of,
    "device": property(lambda tensor: tensor.device),
    "is_cpu": property(lambda tensor: _device_of(tensor) < 0 and not tensor.is_meta),
    "is_cuda": property(lambda tensor: _device_of(tensor) >= 0),
}


def _hide_emulation(patches):
    """Close the ways in which the probe hears of the virtual GPUs, or gets round them."""
    excluded, is_heard, publish = dispatcher.excluded, bus.is_heard, bus.publish
    patches.set(
        bus,
        is_heard=lambda kind: kind.__module__ != gpu.__name__ and not _is_emulating() and is_heard(kind),
        publish=lambda *args, **kwargs: None if _is_emulating() else publish(*args, **kwargs),
    )
    patches.set(dispatcher, excluded=lambda key: excluded(key) if _is_emulating() else contextlib.nullcontext())
    for each in pkgutil.walk_packages(probe.__path__, "torchsan.probe."):
        importlib.import_module(each.name)
    all_checks()
    for name, module in list(sys.modules.items()):
        if name.startswith(("torchsan.probe", "torchsan.numeric", "torchsan.checks")) and hasattr(module, "TensorBase"):
            patches.set(module, TensorBase=_TensorBase())


@contextlib.contextmanager
def strict_cuda(folder, gpus=1):
    """Yield the stand-in. A probe without virtual GPUs that is opened inside takes it for the real thing."""
    beneath, cuda = Probe(ProbeOptions(""), EventWriter(RunDirectory(""))), StrictCuda(folder)
    patches = beneath.patches.unguarded()

    def share_machine(original, above):
        above.state.update(beneath.state)
        above.after_fork += beneath.after_fork
        original(above)

    beneath.open()
    with contextlib.closing(beneath), mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        origins.install(patches)
        virtual.install(patches, Machine("strict", gpus))
        cuda.install(patches, beneath.state[Operators])
        _hide_emulation(patches)
        patches.wrap(Probe, "open", share_machine)
        yield cuda
