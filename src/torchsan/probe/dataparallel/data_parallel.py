"""Record calls through the stock DataParallel, which runs unchanged."""

import functools
import importlib
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from torchsan.compat.compiler import is_in_compiled_code
from torchsan.compat.internals import tree_leaves, tree_map
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Site, hide_own_frames, user_stack
from torchsan.probe.dataparallel.parallel_call import (
    Arguments,
    ParallelCall,
    ParallelFailure,
    Replica,
    ReplicasReturned,
    ReplicasStarting,
    ReplicaWrite,
    SequenceInput,
)
from torchsan.probe.dataparallel.watched_sequences import WATCHED
from torchsan.probe.events import faults
from torchsan.probe.events.loop import Step, StepByHand
from torchsan.probe.guard import for_script, guarded
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import How, Origin, origin_of, set_origin
from torchsan.probe.values import tensors_in


class _Thread(threading.local):
    call: ParallelCall | None = None
    replica: Replica | None = None


_thread = _Thread()


class _Outputs:
    """Lives in the origin of a call's outputs, and so for as long as anything that is computed from them."""


class _Latest:
    """Keeps a call, with its module and its batch, only while the script can still fail on its outputs."""

    call: ParallelCall | None = None
    _outputs: weakref.ref[_Outputs] | None = None

    def keep(self, call: ParallelCall, outputs: _Outputs) -> None:
        if self._outputs is None:
            bus.refresh()
        self.call, self._outputs = call, weakref.ref(outputs, self.drop)

    @bus.on(Step, StepByHand)
    @bus.only_while(lambda self: self._outputs)
    def drop(self, _: object) -> None:
        self.call = None


class _Inputs:
    are_watched = False


def latest_call() -> ParallelCall | None:
    """Return the last DataParallel call that succeeded, if its outputs can still make the script fail."""
    return core.of_episode(_Latest).call


def running_replica() -> tuple[ParallelCall, Replica] | None:
    return (_thread.call, _thread.replica) if _thread.call and _thread.replica else None


def original_of(module: nn.Module) -> nn.Module:
    """Return the module of which this one is the running replica's copy, or else the module itself."""
    call, replica = _thread.call, _thread.replica
    pairs = zip(replica.module.modules(), call.module.modules(), strict=False) if call and replica else ()
    return next((original for copy, original in pairs if copy is module), module)


def note_write(module: nn.Module, name: str, value: Any, site: Site) -> None:
    if _thread.replica is not None:
        _thread.replica.writes.append(ReplicaWrite(module, name, value, site))


def install(patches: Patches) -> None:
    stock = importlib.import_module("torch.nn.parallel.data_parallel")
    patches.wrap(nn.DataParallel, "forward", _forward)
    patches.wrap(nn.parallel, "data_parallel", _functional)
    patches.wrap(stock, "parallel_apply", _apply)
    bus.attach(_Latest)


def watch_inputs(_: Patches) -> None:
    """Also record how replicas use their lists, and what their recurrent and attention layers are given."""
    core.of_probe(_Inputs).are_watched = True


def _forward(original: Callable[..., Any], wrapper: "nn.DataParallel[Any]", /, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, wrapper, *args, **kwargs)
    if not wrapper.device_ids or is_in_compiled_code():
        return run()
    return _record(run, wrapper.module, Arguments(args, kwargs), wrapper.dim, wrapper.device_ids)


def _functional(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    inputs = given["inputs"]
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    arguments = Arguments(inputs, given.get("module_kwargs") or {})
    device_ids = given.get("device_ids") or range(torch.cuda.device_count())
    return _record(lambda: original(*args, **kwargs), given["module"], arguments, given.get("dim", 0), device_ids)


def _record(run: Callable[[], Any], module: nn.Module, arguments: Arguments, dim: int, devices: Sequence[Any]) -> Any:
    device_ids = [device if isinstance(device, int) else torch.device(device).index or 0 for device in devices]
    call = ParallelCall(module, arguments, dim, device_ids, user_stack(), core.steps_done())
    outer, _thread.call = _thread.call, call
    episode = core.current.episode
    forgiven = episode.forgiven
    try:
        output = run()
    except torch.OutOfMemoryError:  # No check may run the call again: the script may go on with a smaller batch.
        raise
    except Exception as error:
        if episode.forgiven == forgiven and not faults.report_fault(ParallelFailure.of(error, call)):
            raise
    finally:
        _thread.call = outer
    if episode.forgiven != forgiven:  # Under `--keep-going`, the script goes on with what one GPU makes of it.
        device = next((weight.get_device() for weight in module.parameters() if weight.is_cuda), device_ids[0])
        args, kwargs = moved_to(device, tuple(arguments))
        return for_script(module.to(device), *args, **kwargs)
    if call.replicas:
        _note_gathered(call, output, outputs := _Outputs())
        episode.state[_Latest].keep(call, outputs)
    return output


def moved_to(device: int, values: Any) -> Any:
    return tree_map(lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf, values)


def _note_gathered(call: ParallelCall, output: Any, outputs: _Outputs) -> None:
    for tensor, part in zip(tensors_in(output), tensors_in(call.replicas[0].output), strict=False):
        call.output_shapes.append(tensor.shape)
        gathered = Origin(origin_of(tensor).place, How.GATHERED, call.stack, was_scalar=part.dim() == 0)
        set_origin(tensor, gathered.noted(token=outputs))
    # The call is kept for a while, and must not keep the replicas or the graph alive.
    call.replicas = []
    detached = tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, tuple(call.arguments))
    call.arguments = Arguments(*detached)


def _apply(original: Callable[..., Any], modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
    call = _thread.call
    if call is None or kwargs_tup is None or not len(modules) == len(inputs) == len(kwargs_tup):
        return original(modules, inputs, kwargs_tup, devices)
    shares = zip(call.device_ids, modules, inputs, kwargs_tup, strict=False)
    call.replicas = [Replica(device, module, Arguments(args, kwargs)) for device, module, args, kwargs in shares]
    bus.publish(ReplicasStarting(call))
    runs = [guarded(functools.partial(_run_replica, call, replica), replica.module) for replica in call.replicas]
    outputs = original(runs, inputs, kwargs_tup, devices)
    bus.publish(ReplicasReturned(call))
    return outputs


def _run_replica(call: ParallelCall, replica: Replica, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    previous = _thread.call, _thread.replica
    _thread.call, _thread.replica = call, replica
    layers = Patches()
    try:
        if core.of_probe(_Inputs).are_watched:
            if replica is not call.replicas[0]:
                args, kwargs = _watch_sequences(replica, call.batch_size, args, kwargs)
            layers = watch_sequence_layers(replica.module, replica.sequence_inputs)
        replica.output = module(*args, **kwargs)
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError):  # The cycle would keep the memory that it lacks.
            replica.error = error
        hide_own_frames(error)
        raise
    finally:
        _thread.call, _thread.replica = previous
        layers.undo()
    return replica.output


def _watch_sequences(replica: Replica, batch_size: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    def is_per_sample(value: Any) -> bool:
        return type(value) in WATCHED and len(value) == batch_size

    def watched(value: Any) -> Any:
        if not is_per_sample(value):
            return value
        replica.watched.append(WATCHED[type(value)](value))
        return replica.watched[-1]

    def within(value: Any) -> Any:
        found = any(map(is_per_sample, tree_leaves(value, is_leaf=is_per_sample)))
        return tree_map(watched, value, is_leaf=is_per_sample) if found else value

    return tuple(map(within, args)), {name: within(value) for name, value in kwargs.items()}


def watch_sequence_layers(module: nn.Module, seen: list[SequenceInput]) -> Patches:
    """Note what goes into the layers that know which of their dimensions is time. Hooks would turn off fast paths."""

    def forward(layer: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sequence = args[0] if args else kwargs.get("input", kwargs.get("query"))
        output = original(*args, **kwargs)
        if isinstance(sequence, torch.Tensor) and sequence.dim() == 3 and not sequence.is_nested:
            seen.append(SequenceInput(layer, sequence.shape, output))
        return output

    patches = Patches()
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            patches.wrap(layer, "forward", functools.partial(forward, layer))
    return patches
