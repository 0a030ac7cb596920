"""Tape the calls of modules, autograd Functions and TorchScript. What runs only torch's code is a single call."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchsan.compat.internals import CHILDREN_KEY, REPLICA_KEY, own_children, own_parameters, tree_leaves
from torchsan.compat.modes import (
    GLOBAL_MODULE_HOOKS,
    has_hooks,
    mode_at,
    mode_count,
    next_node_number,
    pop_mode,
    push_mode,
    remove_modes,
)
from torchsan.numeric.models import Models
from torchsan.numeric.tape import call_state
from torchsan.numeric.tape.calls import Scope
from torchsan.numeric.tape.recorder import TapeRecorder, active_recorder
from torchsan.numeric.tape.whole import MOST_GRAPHS, WholeModule, WholeModules
from torchsan.probe import bus, core
from torchsan.probe.code.frames import sites_of
from torchsan.probe.dataparallel.data_parallel import running_replica
from torchsan.probe.events.loop import LossCalled
from torchsan.probe.guard import contained
from torchsan.probe.loop.function_mode import FunctionMode, resume, unwatched
from torchsan.probe.loop.progress import thread
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import storage_of

STOCK = {
    kind
    for kind in (*vars(nn).values(), nn.modules.linear.NonDynamicallyQuantizableLinear)
    if isinstance(kind, type) and kind.__module__.startswith("torch.nn.modules.") and kind is not nn.SyncBatchNorm
}
MAY_DRAW = {kind for kind in STOCK if not kind.__module__.endswith(("linear", "conv", "norm", "normalization", "loss"))}
MAY_DRAW -= {nn.Sequential, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Flatten, nn.Embedding, nn.MaxPool2d}
LOSSES = {kind for kind in STOCK if kind.__module__.endswith("loss")}
PLAIN_DATA = (Tensor, int, float, str, type(None), torch.dtype)
DTENSOR = ("torch.distributed.tensor.", "torch.distributed._functional_collectives")
CALLS_WORTH_A_CUT = 500


class StockModule(NamedTuple):
    get: Callable[[], nn.Module | None]
    was_training: bool


def _kinds_if_among(module: nn.Module, stock: set[type]) -> set[type] | None:
    kinds, waiting = set(), [module]
    for part in waiting:
        state = part.__dict__
        if type(part) not in stock or has_hooks(state) or "forward" in state or REPLICA_KEY in state:
            return None
        kinds.add(type(part))
        if children := state[CHILDREN_KEY]:
            waiting += [child for child in children.values() if child is not None]
    return None if any(GLOBAL_MODULE_HOOKS) else kinds


def _call_stock(mode: FunctionMode, call: Any, module: nn.Module, may_draw: bool, args: Any, kwargs: Any) -> Any:
    recorder = mode.tape
    pop_mode()
    try:
        randomness = call_state.randomness() if may_draw else None
        output = call(module, *args, **kwargs)
        # One without weights may be made for a single call, as in `nn.MSELoss()(x, y)`.
        get = weakref.ref(module) if own_parameters(module) or own_children(module) else lambda: module
        stock = tuple.__new__(StockModule, (get, module.training))
        recorder.record(stock, type(module).__name__, args, kwargs, output, randomness, depth=5)
    except Exception as error:
        recorder.on_error(error, args)
        raise
    finally:
        resume(mode)
    return output


def _call_whole(mode: FunctionMode, call: Any, module: nn.Module, whole: WholeModule, args: Any, kwargs: Any) -> Any:
    recorder, name, randomness, nodes = mode.tape, type(module).__name__, call_state.randomness(), next_node_number()
    pop_mode()
    try:
        thread.is_in_whole_call = whole.is_used = True
        thread.skips_modules = thread.is_in_users_call and not core.current.options.virtual_gpus
        output = call(module, *args, **kwargs)
        recorder.record(whole, name, args, kwargs, output, randomness, depth=5)
    except Exception as error:
        contained(_record_failure)(recorder, whole, name, args, kwargs, error, randomness)
        raise
    finally:
        thread.is_in_whole_call = thread.skips_modules = False
        resume(mode)
    if (nodes := next_node_number() - nodes) not in whole.graphs:
        whole.note_graph(nodes)
    return output


def _record_failure(
    recorder: TapeRecorder, whole: WholeModule, name: str, args: Any, kwargs: Any, error: Exception, randomness: Any
) -> None:
    """Tape a call that has raised, with a NaN as its result. That stands for the value which it may have refused."""
    with bus.muted():
        stand_in = torch.full((), torch.nan, device="cpu")
    recorder.record(replace(whole, has_raised=True), name, args, kwargs, stand_in, randomness)
    recorder.listener.on_failed_module(error, stand_in)


def _apply(original: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active_recorder()) is None:
        return original(kind, *args, **kwargs)
    if kind.__module__.startswith(DTENSOR) or all(isinstance(leaf, PLAIN_DATA) for leaf in tree_leaves((args, kwargs))):
        randomness = call_state.randomness()
        output = unwatched(original, kind, *args, **kwargs)
        unwatched(recorder.record, kind.apply, kind.__name__, args, kwargs, output, randomness)
        return output
    # A Function that is handed code or state, as a checkpoint is, must not run again. Its own calls are taped instead.
    recorder.tapes.current.effects += 1
    outer, recorder.is_checkpointing = recorder.is_checkpointing, torch.is_grad_enabled()
    try:
        output = original(kind, *args, **kwargs)
    finally:
        recorder.is_checkpointing = outer
    unwatched(_record_passed_through, recorder, args, output)
    return output


def _call_script(original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := active_recorder()) is None:
        return original(script, *args, **kwargs)
    randomness = call_state.randomness()
    output = unwatched(original, script, *args, **kwargs)
    unwatched(recorder.record, script, script.name, args, kwargs, output, randomness)
    return output


def _record_passed_through(recorder: TapeRecorder, args: Any, output: Any) -> None:
    """Tape the views that autograd makes of the inputs that a Function returns."""
    inputs = {(id(storage_of(leaf)), leaf.shape): leaf for leaf in args if type(leaf) is Tensor and not leaf.is_nested}
    for leaf in tree_leaves(output):
        is_plain = type(leaf) is Tensor and not leaf.is_nested and storage_of(leaf) is not None
        if is_plain and (source := inputs.get((id(storage_of(leaf)), leaf.shape))) is not None:
            recorder.record(Tensor.view_as, "view", (source, source), None, leaf)


class ModuleCalls:
    """Surrounds each module's call, to tape it and to sample its output's scale."""

    def __init__(self, main: TapeRecorder, models: Models, note_layer: Callable[..., None]) -> None:
        self._main, self._tapes, self._models, self._note_layer = main, main.tapes, models, note_layer
        self._episode = core.current.episode
        self._sequentials: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stock = STOCK - LOSSES if bus.is_wanted(LossCalled) else STOCK
        self.wholes = WholeModules(STOCK)

    def surround(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (count := mode_count()) and type(mode := mode_at(count - 1)) is FunctionMode and mode.tape is not None:
            output = self._taped(mode, call, module, args, kwargs)
        elif REPLICA_KEY in module.__dict__:
            output = self._in_replica(call, module, args, kwargs)
        else:
            output = call(module, *args, **kwargs)
        if self._episode.pace and not self._tapes.obstacle:
            unwatched(self._note_layer, module, args, output)
        return output

    def _in_replica(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Give the replica's thread a mode of its own, since a new thread has none."""
        parallel, replica = running_replica() or (None, None)
        if parallel is None or replica is None or module is not replica.module or self._tapes.obstacle:
            return call(module, *args, **kwargs)
        recorder = TapeRecorder(self._tapes, self._main.listener, parallel.site, replica.device)
        recorder.scope = self._main.scope
        push_mode(mode := FunctionMode(recorder))
        try:
            return self._taped(mode, call, module, args, kwargs)
        finally:
            remove_modes(FunctionMode)

    def _taped(self, mode: FunctionMode, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        recorder, tapes = mode.tape, self._tapes
        if recorder.scope is None:
            tape = tapes.current
            if not tape.has_graph and len(tape.calls) > CALLS_WORTH_A_CUT and tape is not tapes.first:
                tapes.cut()  # In a loop with no backward.
                tapes.release_first()
            tapes.current.has_graph |= torch.is_grad_enabled()
            self._models.note(module)
            self.wholes.judge_trials(tapes.current)
        is_main = recorder is self._main and recorder.tapes is tapes
        if not module.__dict__.get(CHILDREN_KEY) or not is_main or tapes.is_sharded:
            return self._in_full(mode, call, module, args, kwargs)
        wholes, tape = self.wholes, tapes.current
        if wholes.is_trusted(whole := wholes.of(module), module, args, kwargs):
            return _call_whole(mode, call, module, whole, args, kwargs)
        wholes.compare_state(whole)
        is_due = tape is not tapes.first and wholes.is_due(whole, tape)
        end_trial, nodes = is_due and wholes.begin_trial(whole, module, tape, (args, kwargs)), next_node_number()
        output = self._in_full(mode, call, module, args, kwargs)
        if len(whole.graphs) < MOST_GRAPHS:
            whole.graphs.add(next_node_number() - nodes)
        if end_trial:
            end_trial(output)
        return output

    def _in_full(self, mode: FunctionMode, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._will_last(module) and (kinds := _kinds_if_among(module, self._stock)) is not None:
            return _call_stock(mode, call, module, not MAY_DRAW.isdisjoint(kinds), args, kwargs)
        recorder = mode.tape
        outer = recorder.scope, recorder.walked
        recorder.scope = Scope(weakref.ref(self._models.original_of(module)), recorder.device)
        recorder.walked = sys._getframe(), *sites_of(sys._getframe(3), recorder.walked)
        try:
            return call(module, *args, **kwargs)
        finally:
            recorder.scope, recorder.walked = outer

    def _will_last(self, module: nn.Module) -> bool:
        """Whether a replay would find the module as it is. A `Sequential` may be a slice, made for one call."""
        if type(module) is nn.Sequential and module not in self._sequentials:
            self._sequentials.add(module)
            return False
        return not self._tapes.is_sharded


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd.Function, "apply", _apply)
    for kind in torch.jit.ScriptFunction, torch.ScriptMethod:
        patches.wrap(kind, "__call__", _call_script)
