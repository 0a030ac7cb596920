"""Publish what an operator reads and writes, and whether the host waits for it as it would on CUDA."""

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor

from torchsan.compat import relay
from torchsan.compat.dispatcher import INNER, PYTHON, Kernel, KeySet, Operator, Registrations, excluded
from torchsan.compat.internals import is_transformed, no_torch_function
from torchsan.probe import bus, core
from torchsan.probe.code.frames import LIBRARY, outward, owner_of
from torchsan.probe.core import of_probe
from torchsan.probe.events.gpu import BeforeWrite, DeviceWaited, Effect, OperatorRan
from torchsan.probe.guard import contained
from torchsan.probe.loop.readings import read_now
from torchsan.probe.operators import BELOW
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import CPU, common_place, origin_of, storage_of
from torchsan.probe.tensors.regions import Region
from torchsan.probe.tensors.watchlist import EVERYTHING, Watchlist
from torchsan.probe.values import tensors_among
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.thread_state import state
from torchsan.virtual.operands import index_of

COPIES = ("_to_copy", "copy_", "_foreach_copy_")
EFFECTS = {
    Effect.SHOWS: "_local_scalar_dense",
    Effect.COPIES: "_to_copy|copy|clone|lift_fresh|cat|stack|split_with_sizes_copy",
    Effect.PATCHES: r"where|masked_(fill|scatter)|_?index_(put.*|copy|fill)|put|(\w+_)?scatter|tri[ul]",
    Effect.PICKS: r".*(index|embedding|scatter|_copy|_pad).*|gather|take|masked_select|flip|roll|repeat|_chunk_cat",
}
OVERWRITE = r"copy|fill|zero|bernoulli|cauchy|exponential|geometric|log_normal|normal|random|uniform|.*_like|_?new_.*"
"""These use no value of their first argument."""
BLOCKING = ("_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig")
"""These wait for the stream, as do all whose result or its shape the host must learn."""
INDEXING = ("index", "index_put", "_index_put_impl")
OWN_WORK = (bus.publish.__code__, read_now.__code__)


class Traits(NamedTuple):
    """What holds for every call of an operator. `unread` and `written` name its arguments."""

    name: str
    effect: Effect
    may_block: bool
    unread: set[str]
    written: list[str]


@functools.cache
def _traits(overload: str) -> Traits:
    operator = Operator(overload)
    name, arguments, tags = operator.packet.removeprefix("_foreach_").rstrip("_"), operator.arguments, operator.tags
    is_pointwise = Tag.pointwise in tags or (operator.packet.startswith("_foreach_") and name not in ("norm", "max"))
    named = (effect for effect, names in EFFECTS.items() if re.fullmatch(names, name))
    effect = next(named, Effect.POINTWISE if is_pointwise else Effect.COMPUTES)
    may_block = Tag.dynamic_output_shape in tags or Tag.data_dependent_output in tags or name in BLOCKING + INDEXING
    if Tag.inplace_view in tags:
        return Traits(name, effect, may_block, {each.name for each in arguments}, [])
    written = [each for each in arguments if each.alias_info and each.alias_info.is_write]
    unread = [each for each in written if each.kwarg_only] + arguments[: bool(re.fullmatch(OVERWRITE, name))]
    return Traits(name, effect, may_block, {each.name for each in unread}, [each.name for each in written])


def matters(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call starts an asynchronous copy, touches what is watched, or may wait for that."""
    is_copy = operator.packet in COPIES
    is_async = is_copy and (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
    if is_async and (operator.packet != "copy_" or common_place(args[:2]) in (None, CPU)):  # One GPU keeps its order.
        return True
    if not core.current.state[Watchlist]:
        return False
    is_transfer = state.target is not None and operator.packet in ("_to_copy", "lift_fresh")
    may_block = is_transfer or (is_copy and operator.packet != "_to_copy") or _traits(operator.name).may_block
    return may_block or touches_watched((*args, *kwargs.values()) if kwargs else args)


def touches_watched(values: Iterable[Any]) -> bool:
    if not (watchlist := core.current.state[Watchlist]) or EVERYTHING in watchlist:
        return bool(watchlist)
    with no_torch_function():
        return not watchlist.keys().isdisjoint(map(id, map(storage_of, tensors_among(values))))


def publishing(operator: Operator, run: Kernel, keys: KeySet, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if operator.packet.endswith("_"):
        streams.publish(BeforeWrite, args[0])
    try:
        result = run(keys, *args, **kwargs)
    except Exception:
        publish(_event_of, operator, args, kwargs, None, has_failed=True)
        raise
    if not keys.has(PYTHON):  # A subclass is seen through the operators that it calls.
        publish(_event_of, operator, args, kwargs, result)
    return result


@contained
def publish(make_event: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Publish an access of the script's. torchsan's own readings are none, and must not pass for its waits."""
    for frame in outward(sys._getframe(1)):
        if frame.f_code is OWN_WORK[0] or frame.f_code is OWN_WORK[1]:
            return
        if owner_of(frame.f_code.co_filename) >= LIBRARY:
            break
    if bus.is_heard(OperatorRan):
        with core.of_episode(threading.RLock), excluded(INNER), no_torch_function():
            bus.publish(make_event(*args, **kwargs))


def dense(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors that are views of plain memory, and not empty."""
    strided = (each for each in tensors_among(values) if each.layout is torch.strided and storage_of(each) is not None)
    return [each for each in strided if not (each.is_meta or each.is_nested or is_transformed(each)) and each.numel()]


def _event_of(operator: Operator, args: Any, kwargs: Any, result: Any, has_failed: bool = False) -> OperatorRan:
    name, effect, is_blocking, unread, written = _traits(operator.name)
    given = {argument.name: value for argument, value in operator.named(args, kwargs)}
    unread = {*unread, "self"} if given.get("beta") == 0 else unread  # As in `baddbmm`.
    reads = dense(value for key, value in given.items() if key not in unread)
    created = [] if written or Tag.inplace_view in operator.tags else dense((result,))
    writes = dense(map(given.get, written)) + ([] if "empty" in name else created)
    on_gpu = [origin for origin in map(origin_of, (*reads, *writes, *created)) if origin.device != CPU]
    event = OperatorRan(name, effect, given, reads, writes, created, None, has_failed=has_failed)
    if not on_gpu:
        return event
    gpu = next((origin for origin in on_gpu if origin.place >= 0), on_gpu[0]).device
    if name in INDEXING:  # The host counts a mask, and uploads what is on the CPU.
        is_blocking = any(each.dtype is torch.bool or origin_of(each).place < 0 for each in reads[1:])
    elif name == "lift_fresh":  # `torch.tensor` uploads its data.
        is_blocking = state.target is not None
    elif operator.packet in COPIES and (on_host := [each for each in (*reads, *writes) if index_of(each) == CPU]):
        # Pageable or strided memory is staged: an upload has read it, and a download has ended, when the call returns.
        event.pinned = [each for each in on_host if origin_of(each).is_pinned and len(Region.of(each).spans()) == 1]
        is_staged_download = len(event.pinned) < len(on_host) and index_of(writes[0]) == CPU
        is_blocking = is_staged_download or not given.get("non_blocking")
    event.stream, event.is_blocking = streams.current_id(gpu), is_blocking
    return event


def _item(operator: Operator, keys: KeySet, /, tensor: Tensor | complex) -> Any:
    """Show `item`, which creates no tensor and so has no kernel of the usual kind."""
    if not isinstance(tensor, Tensor):  # A trace's constant reaches Python as a number.
        return tensor
    if relay.IS_NEEDED and keys.has(PYTHON):
        return relay.hand_to_python(operator, keys, tensor)
    if core.current.state[Watchlist]:
        return publishing(operator, operator.redispatch, keys & BELOW, (tensor,), {})
    return operator.redispatch(keys & BELOW, tensor)


def _read(name: str, effect: Effect, original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Show a read that bypasses the dispatcher."""

    def event() -> OperatorRan:
        stream = None if (gpu := index_of(tensor)) == CPU else streams.current_id(gpu)
        return OperatorRan(name, effect, {}, dense((tensor,)), [], [], stream, is_blocking=effect is Effect.SHOWS)

    if core.current.state[Watchlist]:
        publish(event)
    return original(tensor, *args, **kwargs)


def _resize(original: Callable[..., Any], storage: Any, size: int) -> Any:
    if size != storage.nbytes():  # It gets other memory, of which nothing is known.
        of_probe(Watchlist).pop(id(storage), None)
    return original(storage, size)


def _empty_cache(original: Callable[[], None]) -> None:
    streams.publish(DeviceWaited, state.current)  # As `cudaFree` does.
    original()


def install(patches: Patches, registrations: Registrations) -> None:
    item = Operator("aten::_local_scalar_dense")
    registrations.override(item.name, INNER, functools.partial(_item, item))
    for name, effect in ("tolist", Effect.SHOWS), ("numpy", Effect.EXPORTS), ("__reduce_ex__", Effect.EXPORTS):
        patches.wrap(Tensor, name, functools.partial(_read, name, effect))
    patches.wrap(torch.UntypedStorage, "resize_", _resize)
    patches.wrap(torch.cuda, "empty_cache", _empty_cache)
    patches.on_undo(of_probe(Watchlist).clear)
