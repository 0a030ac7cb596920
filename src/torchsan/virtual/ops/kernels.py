"""One kernel per operator, below autograd: see that the operands agree, run it on the CPU, and stamp the results."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchsan.compat import dispatcher, relay
from torchsan.compat.dispatcher import INNER, PYTHON, KeySet, Operator, Registrations, include
from torchsan.probe import bus, core
from torchsan.probe.code.frames import user_stack
from torchsan.probe.cuda import defects
from torchsan.probe.events.faults import CudaAfterFork, refuse
from torchsan.probe.operators import BELOW, Operators
from torchsan.probe.patches import Patches
from torchsan.probe.tensors import edits
from torchsan.probe.tensors.origins import (
    ANYWHERE,
    CPU,
    PLAIN_TYPES,
    UNKNOWN,
    How,
    Origin,
    common_place,
    origin_of,
    stamp,
    storages_of,
)
from torchsan.probe.tensors.watchlist import Watchlist
from torchsan.probe.values import NO_TENSORS, NUMBERS
from torchsan.virtual import unsupported
from torchsan.virtual.machine import memory
from torchsan.virtual.machine.devices import HOST, Machine, resolve
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops import accesses, arithmetic, asserts, determinism, dtypes, mixing
from torchsan.virtual.ops.computing import Computing, Guard

METADATA_ONLY = {"_local_scalar_dense", "_unsafe_view", "is_same_size", "is_set_to", "sym_size", "sym_stride"}
METADATA_ONLY |= {f"_nested_tensor_{table}" for table in ("size", "strides", "storage_offsets")}  # CPU tensors.
NOT_VIEWS = {"lift_fresh"}
"""Declared as a view, and the only operator that sees a tensor built from Python data."""
VIEWS_OF_STORAGE = "aten::set_.source_Storage"
STRIDED, FP32 = torch.strided, torch.float32
NARROW = frozenset(dtypes.WIDER)
"""The dtypes in which a GPU's kernels compute otherwise than the CPU's, in a backward pass too."""
ALL_DTYPES, OTHER_DTYPES = "all", "all but fp32"
_below: dict[int, KeySet] = {}
"""The keys below ours, by the bits of a call's keys. To make the set anew would take twice as long."""


class Kernel(Operator):
    # Slots, because `run` reads them for every operator, and they are the quickest to read.
    __slots__ = ("care_in", "compute", "edits_first", "is_copy", "is_foreach", "is_new", "machine", "watchlist")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.is_new, self._state = True, core.current.state

    def _prepare(self) -> None:
        """Look up what holds for every call. Most operators are never called."""
        self.machine, self.watchlist = self._state[Machine], self._state[Watchlist]
        computing, name = self._state[Computing], self.packet.rstrip("_")
        self.compute = computing.kernel_of(self)
        self.runner = computing.draw if self.is_random else arithmetic.RUNNERS.get(name)
        """The function that runs this operator as a GPU would, for random ones and some in half precision."""
        self.guards = [guard for guard in self._guards(name) if computing.has_values or not guard.reads_values]
        self.missing_dtypes = dtypes.missing_for(self.packet)
        is_always = self.is_random or self.guards or FP32 in self.missing_dtypes
        self.care_in = ALL_DTYPES if is_always else OTHER_DTYPES if self.runner or self.missing_dtypes else None
        self.edits_first = self.packet.endswith("_") and not self.packet.startswith("_amp_")
        self.is_copy = self.packet in accesses.COPIES
        self.is_foreach = self.packet.startswith("_foreach_") and not self.overload.endswith("out")
        self.is_new = False

    def _guards(self, name: str) -> Iterator[Guard]:
        if name in determinism.IN_FORWARD:
            yield Guard(lambda call, _: determinism.check_forward(call), reads_values=False)
        if self.namespace == "aten" and self.packet in memory.FACTORIES:
            yield Guard(memory.check_factory, reads_values=False, guards_cpu_too=True)
        if self.packet == dtypes.UNSCALE:
            yield Guard(lambda call, _: dtypes.refuse_bfloat16_gradients(call), reads_values=False)
        for defect in defects.defects_of(name) if bus.is_wanted(defects.DefectExposed) else ():
            yield Guard(functools.partial(_look_for, defect), defect.reads_values)

    def run(self, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_new:
            self._prepare()
        if relay.IS_NEEDED and keys.has(PYTHON):
            return relay.hand_to_python(self, keys, *args, **kwargs)
        if (below := _below.get(bits := keys.raw_repr())) is None:
            below = _below[bits] = keys & BELOW
        if (self.watchlist or self.is_copy) and keys.has(INNER) and accesses.matters(self, args, kwargs):
            return accesses.publishing(self, self.run, below, args, kwargs)
        target = state.target
        if kwargs and kwargs.get("device") is not None:
            target = _take_device(kwargs) or target
        origin = target or (_on_one_gpu(args) if self.is_foreach else None)
        origin = origin or _agreed_origin((*args, *kwargs.values()) if kwargs else args, None)
        if self.edits_first and core.current.tracks_edits:
            edits.note_edit(args[:1])
        include(INNER, False)  # What the CPU's kernel calls is its own business.
        try:
            is_special = self.care_in and (self.care_in is ALL_DTYPES or args[0].dtype is not FP32)
            if origin is None or is_special or self.machine.is_bad_fork:
                return self._run_with_care(OperatorCall(self, below, args, kwargs), origin, target)
            state.last = origin.device
            try:
                result = self.compute(below, *args, **kwargs)
            except (RuntimeError, IndexError) as error:
                result = self._recover(OperatorCall(self, below, args, kwargs), origin, error)
        finally:
            include(INNER, True)
        if result is not None:
            _stamp(result, target or (origin if origin.is_derived else origin.derived))
        return result

    def _run_with_care(self, call: OperatorCall, agreed: Origin | None, target: Origin | None) -> Any:
        origin = agreed or mixing.reconcile(call)
        if isinstance(origin, list):
            result = call.run()
            for tensor, its_origin in zip(result if isinstance(result, list) else (), origin, strict=False):
                _stamp(tensor, its_origin.derived)
            return result
        if self.machine.is_bad_fork and origin.place >= 0 and target is None:
            inherited = next(tensor for tensor in call.tensors() if tensor.is_cuda)
            refuse(CudaAfterFork(torch.AcceleratorError("CUDA error: initialization error"), inherited))
        state.last = origin.device
        for guard in self.guards:
            if origin.place >= 0 or guard.guards_cpu_too:
                guard.check(call, origin)
        try:
            result = self._run_as_on_gpu(call, origin)
        except (RuntimeError, IndexError) as error:
            result = self._recover(call, origin, error)
        if self.missing_dtypes and origin.place >= 0 and call.args[0].dtype in self.missing_dtypes:
            dtypes.refuse_if_cuda_lacks(call)
        _stamp(result, target or origin.derived)
        return result

    def _run_as_on_gpu(self, call: OperatorCall, origin: Origin) -> Any:
        return self.runner(call, origin) if self.runner else call.run()

    def _recover(self, call: OperatorCall, origin: Origin, error: Exception) -> Any:
        """Handle an error from the CPU's kernel. CUDA's may work, or fail in another way."""
        if (args := self.with_numbers_as_tensors(call.args)) is not None:
            return call._replace(args=args).run()
        if origin.device >= 0:
            unsupported.refuse_if_kernel_is_cuda_only(error)
            memory.refuse_if_host_did(error, origin.device)
            if wider := dtypes.wider_dtypes(call, error):
                return arithmetic.through(wider, call)
            if asserts.refuse_if_asserted(call, error):
                return self._run_as_on_gpu(call, origin)
        try:
            raise error
        finally:
            del error  # Its traceback leads here, and the cycle would keep the operands alive.


def _look_for(defect: defects.Defect, call: OperatorCall, origin: Origin) -> None:
    defects.look_for([defect], call.arguments())


def _agreed_origin(values: Iterable[Any], heaviest: Origin | None) -> Origin | None:
    """Return the heaviest origin, if all the tensors are in one place. This runs for every operator."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            try:
                origin = value.untyped_storage()._origin
            except RuntimeError:
                origin = origin_of(value)
        elif kind in NO_TENSORS:
            continue
        elif kind is list:
            if value and type(value[0]) not in NUMBERS and (heaviest := _agreed_origin(value, heaviest)) is None:
                return None
            continue
        elif isinstance(value, Tensor):
            origin = origin_of(value)
        else:
            continue
        origin.was_used = True
        if heaviest is None:
            heaviest = origin
        elif origin.place != heaviest.place:
            return None
        elif origin.weight > heaviest.weight:
            heaviest = origin
    return heaviest


def _on_one_gpu(args: Iterable[Any]) -> Origin | None:
    """Return any operand's origin if all are on one GPU. This is the quick way for an optimizer's long lists."""
    tensors = []
    for value in args:
        if type(value) is list and value and type(value[0]) not in NUMBERS:
            tensors += value
        elif type(value) not in NO_TENSORS and type(value) is not list:
            return None
    place = common_place(tensors)
    return origin_of(tensors[0]) if place is not None and place >= 0 else None


def _stamp(result: Any, origin: Origin) -> None:
    """Give the results their origin. Memory that has a device keeps it: it may be an operand's."""
    kind = type(result)
    if kind in PLAIN_TYPES and result.layout is STRIDED:
        storage: Any = result.untyped_storage()
        if result.dtype in NARROW:
            core.current.state[Machine].plain_passes = 0
        if storage._origin is UNKNOWN or storage._origin.place == ANYWHERE:
            storage._origin = origin  # As `stamp` does, without the call.
            if on_stamp := core.current.on_stamp:
                on_stamp(storage)
    elif kind is list or kind is tuple:
        for part in result:
            _stamp(part, origin)
    elif isinstance(result, Tensor):
        core.current.state[Machine].plain_passes = 0
        for storage in storages_of(result):
            if storage._origin is UNKNOWN or storage._origin.place == ANYWHERE:
                stamp(storage, origin)


def _take_device(kwargs: dict[str, Any]) -> Origin | None:
    """Turn a CUDA `device` argument into an origin, for callers such as C++, TorchScript and `torch.ops`."""
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if kwargs["device"].type != "cuda" or (index := resolve(kwargs["device"])) is None:
        return None
    kwargs["device"] = HOST
    return Origin(index, How.CREATED, user_stack())


def _kernel_for(name: str) -> dispatcher.Kernel:
    run = Kernel(name).run
    if name.startswith("aten::_foreach_") and name.partition(".")[0].endswith("_"):
        return functools.partial(_change_each, run)
    return functools.partial(_view_storage, run) if name.startswith(VIEWS_OF_STORAGE) else run


def _change_each(run: dispatcher.Kernel, keys: KeySet, tensors: list[Tensor], /, *args: Any, **kwargs: Any) -> None:
    """Keep a sparse tensor where it is. To change it gives it new memory, which these operators do not return."""
    sparse = [(each, origin_of(each)) for each in tensors if each.layout is not STRIDED]
    run(keys, tensors, *args, **kwargs)
    for tensor, origin in sparse:
        _stamp(tensor, origin)


def _view_storage(run: dispatcher.Kernel, keys: KeySet, tensor: Tensor, storage: Any, /, *args: Any) -> Any:
    """Put a tensor where its new storage is. An unstamped storage, as from a file, is the host's."""
    if storage._origin is UNKNOWN:
        stamp(storage, Origin(CPU, How.LOADED, user_stack()))
    return run(keys, tensor, storage, *args)


@functools.cache
def needs_kernel(name: str) -> bool:
    """Return False for a view, which shares its base's origin, and a composite, whose parts have kernels."""
    packet = name.partition("::")[2].partition(".")[0]
    if packet in METADATA_ONLY:
        return False
    if dispatcher.has_kernel(name, "CompositeImplicitAutograd") and not dispatcher.has_kernel(name, "CPU"):
        return False
    aliases = (value.alias_info for value in dispatcher.schema_of(name).returns)
    return packet in NOT_VIEWS or not any(alias and not alias.is_write for alias in aliases)


def install(patches: Patches, registrations: Registrations) -> None:
    operators = core.of_probe(Operators)
    for name in dispatcher.operator_names():
        if name.startswith("aten::") and needs_kernel(name):
            operators.add(name, _kernel_for(name))
        elif name.startswith("aten::") and relay.IS_NEEDED:
            relay.cover(Operator(name), registrations)
