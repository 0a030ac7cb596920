"""Record what each step reads and does, in the same way on N GPUs and on one."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchsan.compat.dispatcher import Kernel, Operator
from torchsan.compat.internals import is_replica, plain_attributes
from torchsan.findings import Label
from torchsan.probe import bus, core
from torchsan.probe.code.frames import USER, live_frames, owner_of, user_stack, variables_of
from torchsan.probe.events.loop import Backward, BackwardEnded, BeforeUpdate, ModelCall, SchedulerStepped, Step
from torchsan.probe.loop.optimizers import all_optimizers, history_of, parameters_of
from torchsan.probe.operators import Operators
from torchsan.probe.patches import Patches
from torchsan.probe.values import tensors_in
from torchsan.tracing.order import Order
from torchsan.tracing.scale import calls, samples, steady
from torchsan.tracing.scale.calls import Call, Calls, addresses_of
from torchsan.tracing.values import host_copy, line_at, tensors_of

Tensors = dict[str, Tensor]


@dataclass
class Settings:
    """The numbers in an optimizer's groups at one step."""

    groups: list[dict[str, Any]]
    scheduled: int
    """How often a scheduler has stepped since the step before."""
    is_sgd: bool
    made: Label | None
    scheduler: Label | None


@dataclass
class StepTrace:
    weights: Tensors = field(default_factory=dict)
    from_backward: Tensors = field(default_factory=dict)
    """The gradients before the script changed them, if it did."""
    gradients: Tensors = field(default_factory=dict)
    updated: Tensors = field(default_factory=dict)
    inputs: list[Tensor] = field(default_factory=list)
    """Those of the first model, where no DataLoader gave them."""
    calls: list[Call] = field(default_factory=list)
    losses: list[int] = field(default_factory=list)
    """The places among the calls of those that made a loss."""
    edits: tuple[int, ...] = ()
    """The places of those that last changed a gradient."""
    kept: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The places of those that changed what a module keeps for later steps, by its name."""
    passes: int = 0
    backward: Label | None = None
    settings: Settings = field(default_factory=lambda: Settings([], 0, False, None, None))


@dataclass
class ModelMet:
    """A model is about to be called for the first time."""

    tensors: Tensors


@dataclass
class GradientsTraced:
    step: StepTrace
    optimizer: Optimizer
    parameters: Tensors


@dataclass
class StepTraced:
    step: StepTrace
    parameters: Tensors


def whole(tensor: Tensor) -> Tensor:
    """Return a copy on the host. A DTensor is gathered, so all ranks must come here together."""
    with bus.muted(), torch.no_grad():
        gathered = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return host_copy(gathered, torch.float32 if tensor.dtype in steady.HALF else None)


class Steps:
    def __init__(self) -> None:
        self._step, self._calls = StepTrace(), core.of_episode(Calls)
        self._names: dict[int, str] = {}
        self._named: Tensors = {}
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._first_model: int | None = None
        self._updating: Tensors | None = None
        self._scheduled = 0

    @bus.on(ModelCall)
    def on_model(self, call: ModelCall) -> None:
        if is_replica(call.module) or not call.is_outermost:
            return
        if call.module not in self._met:
            self._met.add(call.module)  # Its holder names its tensors: Lightning calls that only under DDP.
            frames = (frame for frame in reversed(live_frames()) if owner_of(frame.f_code.co_filename) is USER)
            held = (
                variables_of(frame).get(frame.f_code.co_varnames[0]) for frame in frames if frame.f_code.co_argcount
            )
            holders = (each for each in held if isinstance(each, nn.Module) and call.module in each.modules())
            tensors = tensors_of(next(holders, call.module)).items()
            bus.publish(
                ModelMet({self._name(each, path): each for path, each in tensors if id(each) not in self._names})
            )
        if torch.is_grad_enabled() and not core.of_episode(steady.Steadiness).has_batch:
            self._first_model = self._first_model or id(call.module)
            if self._first_model == id(call.module):
                self._step.inputs += map(whole, tensors_in((call.args, call.kwargs))[:1])

    @bus.on(Backward)
    def on_backward(self, backward: Backward) -> None:
        self._step.passes += 1
        self._step.losses += self._calls.writers_of(backward.outputs)
        self._step.backward = line_at(user_stack())

    @bus.on(BackwardEnded)
    def on_backward_ended(self, _: BackwardEnded) -> None:
        self._calls.begin_pass()
        if self._calls.is_on:
            self._step.from_backward = _gradients(self._parameters(*all_optimizers()))

    @bus.on(SchedulerStepped)
    def on_scheduler(self, _: SchedulerStepped) -> None:
        self._scheduled += 1

    @bus.on(BeforeUpdate)
    def before_update(self, update: BeforeUpdate) -> None:
        if self._updating is not None:  # An optimizer inside another, or a closure that runs again.
            return
        step, optimizer, history = self._step, update.optimizer, history_of(update.optimizer)
        self._calls.is_on, self._updating = False, self._parameters(optimizer)
        step.weights = {name: whole(weight) for name, weight in self._updating.items()}
        step.gradients, step.calls = _gradients(self._updating), self._calls.calls
        step.edits = self._calls.writers_of([each.grad for each in self._updating.values() if each.grad is not None])
        step.from_backward = step.from_backward if step.edits else {}
        kept = {name: each for model in self._met for name, each in _kept_by(model)}
        step.kept = {name: self._calls.writers_of([each]) for name, each in kept.items()}
        self._calls.kept = {address: name for name, each in kept.items() for address in addresses_of([each])}
        groups = [
            {name: value for name, value in group.items() if type(value) in (float, tuple)}
            | {"lr": float(group.get("lr") or 0)}
            for group in optimizer.param_groups
        ]
        lines = line_at(history.created), line_at(history.scheduled)
        step.settings = Settings(groups, self._scheduled, isinstance(optimizer, torch.optim.SGD), *lines)
        bus.publish(GradientsTraced(step, optimizer, self._parameters(optimizer)))

    @bus.on(Step)
    def on_step(self, _: Step) -> None:
        step, parameters = self._step, self._updating or {}
        self._step, self._updating, self._scheduled = StepTrace(), None, 0
        step.updated = {name: whole(weight) for name, weight in parameters.items()}
        bus.publish(StepTraced(step, parameters))
        self._calls.begin_step()
        self._calls.is_on = core.steps_done() < core.of_probe(Order).steps

    def _parameters(self, *optimizers: Optimizer) -> Tensors:
        return {self._name(weight, "parameter"): weight for weight in parameters_of(*optimizers)}

    def _name(self, tensor: Tensor, wanted: str) -> str:
        if id(tensor) not in self._names:
            taken = sum(name.partition(" #")[0] == wanted for name in self._named) if wanted in self._named else 0
            name = self._names[id(tensor)] = f"{wanted} #{taken + 1}" if taken else wanted
            self._named[name] = tensor  # Kept, so that no other tensor gets its id.
            self._calls.weights |= dict.fromkeys(addresses_of([tensor]), name)
        return self._names[id(tensor)]


def _kept_by(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for part in model.modules():
        for key, value in (*part.named_buffers(recurse=False), *plain_attributes(part).items()):
            if type(value) is Tensor and not value.requires_grad:
                yield f"{type(part).__name__}.{key}", value


def _gradients(parameters: Tensors) -> Tensors:
    return {name: whole(weight.grad) for name, weight in parameters.items() if weight.grad is not None}


def install(patches: Patches) -> None:
    steady.install(patches)
    samples.install(patches)
    bus.attach(Calls)
    bus.attach(Steps)
    operators = core.of_probe(Operators)

    def surround(name: str, kernel: Kernel) -> Kernel:
        return partial(calls.run, operator := Operator(name), partial(steady.run, operator, kernel))

    operators.listen(list(operators.kernels), surround)
