"""A model is trained in eval mode."""

import functools
import weakref
from collections import deque
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchsan.checks.check import on
from torchsan.checks.labels import label_at
from torchsan.checks.training import statements
from torchsan.checks.training.opening import Review, early, is_readable, measuring, read_later
from torchsan.compat.internals import BatchNorm, Dropout, own_children
from torchsan.findings import Finding
from torchsan.findings.rules.training import EVAL_MODE_KEPT, TRAINS_IN_EVAL_MODE
from torchsan.probe import core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.core import When
from torchsan.probe.events.loop import BeforeUpdate, ModelCall, Traced
from torchsan.probe.events.program import SetToEval
from torchsan.probe.loop.optimizers import all_optimizers, parameters_of
from torchsan.probe.loop.progress import Progress


class DroppingOut(set[type]):
    """The classes of model that have called `F.dropout` in training."""


def affected_by_mode(model: nn.Module) -> str:
    """Name what works otherwise in eval mode, among the layers that are in the mode of the model's first."""
    mode = _first_layer(model).training
    kinds = {"dropout"} if type(model) in core.of_episode(DroppingOut) else set()
    for layer in (each for each in model.modules() if each.training == mode):
        if isinstance(layer, BatchNorm) and vars(layer)["track_running_stats"]:
            kinds.add("BatchNorm")
        elif isinstance(layer, Dropout | nn.MultiheadAttention | nn.RNNBase) and vars(layer).get(
            "p", vars(layer).get("dropout")
        ):
            kinds.add("dropout")
    return " and ".join(sorted(kinds))


def _first_layer(model: nn.Module) -> nn.Module:
    """Return what stands for a model. Its container may be made anew for each call, as a slice is."""
    return next(each for each in model.modules() if not own_children(each))


@dataclass
class Use:
    """How a model has been called since it was last put into eval mode."""

    set_to_eval: Stack = ()
    has_trained: bool = False
    has_validated: bool = False
    steps: int = 0
    weights: set[int] = field(default_factory=set)
    finding: Finding | None = None
    """What to say if this step's call, in eval mode and with gradients, turns out to train it."""
    is_in_training: bool = False
    """This step has also called it in training mode."""


class EvalMode:
    def __init__(self) -> None:
        self._uses = WeakIdKeyDictionary()
        self._evals: deque[tuple[weakref.ref[nn.Module], Stack]] = deque(maxlen=8)
        self._found: Finding | None = None

    @on(Traced)
    @early
    def note_dropout(self, call: Traced) -> None:
        if call.name.startswith("dropout") and call.kwargs.get("training") and call.kwargs.get("p"):
            core.of_episode(DroppingOut).add(type(core.of_episode(Progress).model))

    @on(SetToEval)
    def note_eval(self, event: SetToEval) -> None:
        self._evals.appendleft((weakref.ref(event.module), stack := user_stack()))
        if (use := self._uses.get(_first_layer(event.module))) and stack[:1] != use.set_to_eval[:1]:
            use.has_validated = False

    @on(ModelCall, when=When.FIRST)
    def note_call(self, call: ModelCall) -> None:
        if not all_optimizers():
            return
        model, layer, has_grad = call.module, _first_layer(call.module), torch.is_grad_enabled()
        use = self._uses.setdefault(layer, Use())
        if layer.training:
            use.has_trained, use.steps, use.is_in_training = use.has_trained or has_grad, 0, True
        elif not (use.finding if has_grad else use.has_validated):
            roots = ((root(), stack) for root, stack in self._evals)
            use.set_to_eval = next((stack for root, stack in roots if root is not None and layer in root.modules()), ())
            use.has_validated |= not has_grad and (use.has_trained or _is_running(use.set_to_eval))
            if has_grad and not any(each.training for each in model.modules() if not own_children(each)):
                use.finding, use.weights = _finding(model, use), set(map(id, model.parameters()))
                _look_at_statistics(model, use)

    @on(BeforeUpdate, when=When.FIRST)
    def note_update(self, update: BeforeUpdate) -> None:
        for use in self._uses.values():
            weights = parameters_of(update.optimizer) if use.finding and not use.is_in_training else ()
            if any(id(each) in use.weights and each.grad is not None for each in weights):
                use.steps += 1
                self._found = use.finding if use.steps >= 2 else self._found
            use.finding, use.is_in_training = None, False

    @on(Review)
    def trains_in_eval(self, _: Review) -> Finding | None:
        return self._found


def _is_running(stack: Stack) -> bool:
    return bool(stack) and any(site.code is stack[0].code for site in user_stack())


def _finding(model: nn.Module, use: Use) -> Finding | None:
    if not (kinds := affected_by_mode(model)):
        return None
    scene = Scene.here()
    # Rollouts of a model that is kept in eval mode from its set-up on are no validation.
    has_returned = bool(use.set_to_eval) and not _is_running(use.set_to_eval)
    is_left = use.has_validated + use.has_trained + has_returned >= 2
    called, name = label_at(scene.stack, "trains in it"), scene.name_of(model)
    return Finding(
        TRAINS_IN_EVAL_MODE if is_left else EVAL_MODE_KEPT,
        f"`{type(model).__name__}` is {'still ' * is_left}in eval mode when it is trained, which alters its {kinds}",
        cause=label_at(use.set_to_eval, "switches to eval mode") or called,
        symptom=called,
        fix="call `train()` on it first",
        edits=statements.add_before(scene.stack, f"{name}.train()") if name else [],
    )


def _look_at_statistics(model: nn.Module, use: Use) -> None:
    """Eval mode is not meant where a BatchNorm that is not frozen has no statistics yet, and so normalises nothing."""

    def judge(finding: Finding, has_statistics: float) -> None:
        if not has_statistics and use.finding is finding:
            message = f"{finding.message}: the statistics have not seen one batch"
            use.finding = replace(finding, rule=TRAINS_IN_EVAL_MODE, message=message)

    norms = (each for each in model.modules() if isinstance(each, BatchNorm))
    trained = (each for each in norms if all(weight.requires_grad for weight in each.parameters()))
    mean = next((getattr(each, "running_mean", None) for each in trained), None)
    with measuring():
        if use.finding and use.finding.rule is EVAL_MODE_KEPT and mean is not None and is_readable(mean):
            read_later(functools.partial(judge, use.finding), mean.any())
