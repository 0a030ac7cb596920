"""Modules, autograd Functions and TorchScript. What runs only torch's own code is one call on the tape."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchsan.compat.internals import tree_leaves
from torchsan.compat.modes import GLOBAL_MODULE_HOOKS, has_hooks, mode_count, pop_mode, push_mode, remove_modes
from torchsan.numeric import conditions
from torchsan.numeric.layers import LayerScales
from torchsan.numeric.models import Models
from torchsan.numeric.recorder import Recorder, active_recorder, resume, untaped
from torchsan.numeric.tape import Scope, storage_of
from torchsan.probe.data_parallel import running_replica
from torchsan.probe.patches import Patches

STOCK = {
    kind
    for kind in (*vars(nn).values(), nn.modules.linear.NonDynamicallyQuantizableLinear)
    if isinstance(kind, type) and kind.__module__.startswith("torch.nn.modules.") and kind is not nn.SyncBatchNorm
}
MAY_DRAW = {kind for kind in STOCK if not kind.__module__.endswith(("linear", "conv", "norm", "normalization", "loss"))}
MAY_DRAW -= {nn.Sequential, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Flatten, nn.Embedding, nn.MaxPool2d}
PLAIN_DATA = (Tensor, int, float, str, type(None), torch.dtype)
CALLS_WORTH_A_CUT = 500


class StockModule(NamedTuple):
    get: Callable[[], nn.Module | None]
    was_training: bool


def _kinds_if_stock(module: nn.Module) -> set[type] | None:
    kinds, waiting = set(), [module]
    for part in waiting:
        state = part.__dict__
        if type(part) not in STOCK or has_hooks(state) or "forward" in state or "_is_replica" in state:
            return None
        kinds.add(type(part))
        if children := state["_modules"]:
            waiting += [child for child in children.values() if child is not None]
    return None if any(GLOBAL_MODULE_HOOKS) else kinds


def _call_stock(recorder: Recorder, call: Any, module: nn.Module, may_draw: bool, args: Any, kwargs: Any) -> Any:
    pop_mode()
    try:
        randomness = conditions.randomness() if may_draw else None
        output = call(module, *args, **kwargs)
        # One without weights may be made for a single call, as in `nn.MSELoss()(x, y)`.
        get = weakref.ref(module) if module._parameters or module._modules else lambda: module
        stock = tuple.__new__(StockModule, (get, module.training))
        recorder.record(stock, type(module).__name__, args, kwargs, output, randomness, depth=4)
    except Exception as error:
        recorder.listener.on_error(error, args)
        raise
    finally:
        resume(recorder)
    return output


def _apply(original: Callable[..., Any], kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (recorder := active_recorder()) is None:
        return original(kind, *args, **kwargs)
    if all(isinstance(leaf, PLAIN_DATA) for leaf in tree_leaves((args, kwargs))):
        randomness = conditions.randomness()
        output = untaped(original, kind, *args, **kwargs)
        untaped(recorder.record, kind.apply, kind.__name__, args, kwargs, output, randomness)
        return output
    # It is handed code or state, as a checkpoint is, and must not run again. Its calls stand for it.
    outer, recorder.is_checkpointing = recorder.is_checkpointing, torch.is_grad_enabled()
    try:
        output = original(kind, *args, **kwargs)
    finally:
        recorder.is_checkpointing = outer
    untaped(_record_passed_through, recorder, args, output)
    return output


def _call_script(original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (recorder := active_recorder()) is None:
        return original(script, *args, **kwargs)
    randomness = conditions.randomness()
    output = untaped(original, script, *args, **kwargs)
    untaped(recorder.record, script, script.name, args, kwargs, output, randomness)
    return output


def _record_passed_through(recorder: Recorder, args: Any, output: Any) -> None:
    """Autograd makes a new view of each input that a Function returns."""
    inputs = {(id(storage_of(leaf)), leaf.shape): leaf for leaf in args if type(leaf) is Tensor and not leaf.is_nested}
    for leaf in tree_leaves(output):
        is_plain = type(leaf) is Tensor and not leaf.is_nested and storage_of(leaf) is not None
        if is_plain and (source := inputs.get((id(storage_of(leaf)), leaf.shape))) is not None:
            recorder.record(Tensor.view_as, "view", (source, source), None, leaf)


def install(patches: Patches, main: Recorder, models: Models, layers: LayerScales) -> None:
    original, tapes = nn.Module._call_impl, main.tapes

    def in_replica(module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A new thread has no modes."""
        parallel, replica = running_replica() or (None, None)
        if parallel is None or replica is None or module is not replica.module or tapes.obstacle:
            return original(module, *args, **kwargs)
        recorder = Recorder(tapes, main.listener, parallel.stack[0] if parallel.stack else None, replica.device)
        recorder.scope = main.scope
        push_mode(recorder)
        try:
            return taped(recorder, module, args, kwargs)
        finally:
            remove_modes(Recorder)

    def taped(recorder: Recorder, module: nn.Module, args: Any, kwargs: Any) -> Any:
        outer = recorder.scope
        if outer is None:
            tape = tapes.current
            if not tape.has_graph and len(tape.calls) > CALLS_WORTH_A_CUT and tape is not tapes.first:
                tapes.cut()  # In a loop with no backward.
            tapes.current.has_graph |= torch.is_grad_enabled()
            models.note(module)
        if (kinds := _kinds_if_stock(module)) is not None:
            return _call_stock(recorder, original, module, not MAY_DRAW.isdisjoint(kinds), args, kwargs)
        recorder.scope = Scope(weakref.ref(models.original_of(module)), recorder.device)
        try:
            return original(module, *args, **kwargs)
        finally:
            recorder.scope = outer

    @functools.wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(module, *args, **kwargs)
        if mode_count() and (recorder := active_recorder()) is not None:
            output = taped(recorder, module, args, kwargs)
        elif "_is_replica" in module.__dict__:
            output = in_replica(module, args, kwargs)
        else:
            output = original(module, *args, **kwargs)
        if layers.is_sampling:
            untaped(layers.note, module, args, output)
        return output

    patches.set(nn.Module, _call_impl=call)
    patches.wrap(torch.autograd.Function, "apply", _apply)
    for kind in torch.jit.ScriptFunction, torch.ScriptMethod:
        patches.wrap(kind, "__call__", _call_script)
