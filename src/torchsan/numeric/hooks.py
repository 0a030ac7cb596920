"""Connect the watch to torch, and keep the tape out of whatever it would slow down or change."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from torchsan.compat import modes
from torchsan.compat.internals import is_in_backward, no_torch_function
from torchsan.numeric import entries, updates, weight_edits, whole_calls
from torchsan.numeric.batches import Batches
from torchsan.numeric.reactions import Reactions
from torchsan.numeric.recorder import Recorder, active_recorder, taped, untaped
from torchsan.numeric.tape import storage_of
from torchsan.numeric.troubles import Harm
from torchsan.numeric.watch import Watch
from torchsan.probe import bus
from torchsan.probe.frames import user_stack
from torchsan.probe.happenings import Collective, Exit, OptimizerCreated, Step, Uncaught
from torchsan.probe.parallel_call import ReplicasReturned, ReplicasStarting
from torchsan.probe.patches import Patches

COMPILED = "compiled code cannot be replayed; run with TORCH_COMPILE_DISABLE=1"
CAPTURED = "a CUDA graph cannot be replayed"


class Hooks:
    def __init__(self) -> None:
        self._watch = Watch()
        self._reactions = Reactions(self._watch)
        self._recorder = Recorder(self._watch.tapes, self._reactions)
        self._has_failed = False

    def install(self, patches: Patches) -> None:
        watch = self._watch
        whole_calls.install(patches, self._recorder, watch.models, watch.scales.layers)
        Batches(watch.tapes, watch.search.trace_in_batch).install(patches)
        entries.install(patches)
        updates.install(patches)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(Tensor, "backward", untaped)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        for owner, name in (Optimizer, "zero_grad"), (nn.Module, "zero_grad"), (torch.amp.GradScaler, "update"):
            patches.wrap(owner, name, self._end_accumulation)
        patches.wrap(torch.amp.GradScaler, "unscale_", untaped)
        for name in "clip_grad_norm_", "clip_grad_value_":
            patches.wrap(nn.utils, name, untaped)
        patches.wrap(torch.overrides, "has_torch_function", _has_torch_function)
        patches.wrap(torch._utils, "_rebuild_tensor", _unpickle)
        patches.wrap(torch.utils, "swap_tensors", self._swap_tensors)
        patches.wrap(torch, "compile", functools.partial(self._compile, functools.cache(lambda: self._await(patches))))
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture)
        self._wrap_steps(patches)
        bus.subscribe(patches, ReplicasStarting, watch.models.on_replicas)
        bus.subscribe(patches, ReplicasReturned, watch.models.on_replicas)
        bus.subscribe(patches, OptimizerCreated, watch.scales.on_new_optimizer)
        bus.subscribe(patches, Collective, _mark_received)
        bus.subscribe(patches, Step, lambda _: self._safely(watch.after_update))
        bus.subscribe(patches, Uncaught, self._on_uncaught)
        bus.subscribe(patches, Exit, self._on_exit)
        patches.on_undo(weight_edits.forget)
        patches.on_undo(lambda: self._stop_taping("the watch has ended"))
        modes.push_mode(self._recorder)

    def _safely(self, action: Callable[..., None], *args: Any) -> None:
        """Our fault must not end the user's training. Under a dispatch mode, the script would see our operators."""
        if self._has_failed or self._watch.found is not None or modes.dispatch_mode_count() or bus.is_muted():
            return
        try:
            with no_torch_function():
                action(*args)
        except Exception as error:
            self._has_failed = True
            self._recorder.fail(error)

    def _backward(
        self, original: Callable[..., None], /, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if is_dynamo_compiling() or is_in_backward() or _is_capturing(self._watch):
            return original(tensors, grad_tensors, *args, **kwargs)
        outputs = [
            each for each in (tensors if isinstance(tensors, list | tuple) else [tensors]) if isinstance(each, Tensor)
        ]
        try:
            untaped(original, tensors, grad_tensors, *args, **kwargs)
        except RuntimeError as error:
            if "returned nan" in str(error):  # `detect_anomaly`
                self._safely(self._suspect_backward, outputs, grad_tensors)
            raise
        self._safely(self._watch.after_backward, outputs, grad_tensors)
        return self._reactions.after_backward()

    def _suspect_backward(self, outputs: list[Tensor], seeds: Any) -> None:
        site = next(iter(user_stack()), None)
        self._watch.suspicion = self._watch.suspect(Harm.GRADIENT, outputs, site, seeds=seeds, spoiled=[])

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._watch.loss_scale = getattr(scaler, "_scale", None)
        return scaled

    def _end_accumulation(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._watch.on_gradients_cleared()
        untaped(original, *args, **kwargs)

    def _wrap_steps(self, patches: Patches) -> None:
        """torch hooks a class's `step` when its first optimizer is made. Its hooks would run inside our mode."""
        wrapped: set[type] = set()

        def wrap(kinds: Iterable[type]) -> None:
            for kind in kinds:
                if kind not in wrapped and hasattr(vars(kind).get("step"), "hooked"):
                    wrapped.add(kind)
                    patches.wrap(kind, "step", self._step)

        def hook_step(original: Callable[..., None], optimizer: Optimizer) -> None:
            original(optimizer)
            wrap(type(optimizer).__mro__)

        wrap(_subclasses(Optimizer))
        patches.wrap(Optimizer, "_patch_step_function", hook_step)

    def _step(self, original: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_capturing(self._watch):
            return original(optimizer, *args, **kwargs)
        if args and callable(args[0]):
            args = self._taped(optimizer, args[0]), *args[1:]
        elif kwargs and callable(kwargs.get("closure")):
            kwargs["closure"] = self._taped(optimizer, kwargs["closure"])
        else:
            self._safely(self._watch.before_update, optimizer)
        return untaped(original, optimizer, *args, **kwargs)

    def _taped(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        recorder = active_recorder()

        @functools.wraps(closure)
        def run(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs) if recorder is None else taped(recorder, closure, *args, **kwargs)
            self._safely(self._watch.before_update, optimizer)
            return loss

        return run

    def _swap_tensors(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """It refuses a tensor that has a weak reference."""
        self._watch.tapes.forget()
        self._watch.suspicion = None
        self._reactions.after_backward()
        weight_edits.forget()
        untaped(original, *args, **kwargs)

    def _compile(self, prepare: Callable[[], None], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        prepare()
        return compiled

    def _await(self, patches: Patches) -> None:
        """Libraries compile functions that never run, so the tape stays on until one does."""

        def choose(original: Callable[[Any], Any], callback: Any) -> Any:
            if (chosen := original(callback)) and self._watch.tapes.obstacle != COMPILED:
                self._stop_taping(COMPILED)
            return chosen

        if (evaluator := sys.modules.get("torch._dynamo.eval_frame")) is not None:
            patches.wrap(evaluator, "_callback_from_stance", choose)

    def _capture(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._stop_taping(CAPTURED)
        original(*args, **kwargs)

    def _stop_taping(self, reason: str) -> None:
        self._watch.tapes.forget()
        self._watch.tapes.obstacle = reason
        self._watch.scales.layers.stop()
        modes.remove_modes(Recorder)

    def _on_uncaught(self, uncaught: Uncaught) -> None:
        if not self._has_failed:
            untaped(self._reactions.on_crash, uncaught.error)

    def _on_exit(self, _: Exit) -> None:
        self._safely(self._reactions.at_exit)
        self._safely(self._watch.at_exit)
        self._stop_taping("the process is ending")


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _subclasses(child))]


def _is_capturing(watch: Watch) -> bool:
    return watch.tapes.obstacle == CAPTURED and torch.cuda.is_current_stream_capturing()


def _has_torch_function(original: Callable[[Any], bool], values: Any) -> bool:
    """Attention's fast paths ask this. They round differently, so our mode must not turn them off."""
    if is_dynamo_compiling() or not modes.mode_count():
        return original(values)
    with modes.without_modes(Recorder):
        return original(values)


def _unpickle(original: Callable[..., Tensor], /, *args: Any) -> Tensor:
    """It makes an empty tensor, and then hands it memory in a way that no mode sees."""
    tensor = untaped(original, *args)
    entries.note_if_from_outside(tensor, ())
    return tensor


def _mark_received(collective: Collective) -> None:
    for tensor in collective.tensors if collective.role in ("", "batchnorm", "fsdp") else ():
        if (storage := storage_of(tensor)) is not None:
            storage._is_received = True
