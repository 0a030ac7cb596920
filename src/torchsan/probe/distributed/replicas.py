"""Log fingerprints of the weights, gradients and batches that ranks should agree on. No collective is added."""

import itertools
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchsan.compat.compiler import is_in_compiled_code
from torchsan.compat.internals import TensorBase, no_torch_function
from torchsan.probe import bus, core
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.distributed import rank
from torchsan.probe.distributed.averaging import Averaging
from torchsan.probe.distributed.fingerprints import can_read, digest_of, hand_in, hand_in_fingerprints
from torchsan.probe.distributed.landmarks import Landmarks
from torchsan.probe.distributed.rank import Rank
from torchsan.probe.distributed.wrappers import Wrapped, all_wrapped, wrapped_by
from torchsan.probe.events.loop import SchedulerStepped, Step
from torchsan.probe.events.program import Collective, RankLeaving, StateLoaded, Unchecked
from torchsan.probe.loop import loaders
from torchsan.probe.loop.modules import assignment_of, assignments_along
from torchsan.probe.loop.optimizers import history_of, parameters_of
from torchsan.probe.loop.progress import Phase, Progress
from torchsan.probe.loop.readings import Readings
from torchsan.probe.patches import Patches
from torchsan.probe.tensors import edits
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import PLAIN_TYPES, origin_of, storages_of
from torchsan.probe.values import tensors_in
from torchsan.runlog.ranks import ChoseToDiffer, Fed, ModelDefined, Stepped

ALL_UNTIL, LONG_RUN = 16, 256
"""All weights are compared in the first steps. From then on they take turns, since drift does not heal."""
LEAST_IN_TURN, MOST_TURNS, MOST_TURNS_IN_LONG_RUN = 2, 16, 64
BATCHES_COMPARED = 6
POINT_TO_POINT = ("send", "recv")
KEEP_REPLICAS_EQUAL = ("default_hooks", "powerSGD_hook", "quantization_hooks")
TRAINED_ALONE = (
    "the optimizer of {}:{} trains weights that no DDP wraps, so each rank has its own; that was taken as meant"
)
_requires_grad = TensorBase.requires_grad.__get__


@dataclass
class Tracked:
    """An optimizer's parameters that one group keeps equal."""

    name: str
    steps: int = 0
    members: list[int] = field(default_factory=list)
    outline: list[object] = field(default_factory=list)
    """What the fields below depend on, under DDP."""
    model: weakref.ref[Wrapped] | None = None
    group: int | None = None
    positions: list[int] = field(default_factory=list)
    """Among the optimizer's parameters."""


class Replicas:
    def __init__(self) -> None:
        self.group: int | None = None
        """The group that kept the latest step's weights equal."""
        self._averaging = Averaging()
        self._tracked: weakref.WeakKeyDictionary[Optimizer, Tracked] = weakref.WeakKeyDictionary()
        self._rate_set: weakref.WeakKeyDictionary[Optimizer, Stack] = weakref.WeakKeyDictionary()
        self._syncs: Counter[int] = Counter()
        self._last_sync: dict[int, int] = {}
        self.shares_activations = self._chose_to_differ = False

    def forward(self, original: Callable[..., Any], ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not is_in_compiled_code() and ddp.training and torch.is_grad_enabled() and can_read():
            if model := wrapped_by(ddp):
                model.skips_sync = not ddp.require_backward_grad_sync
                if model.skips_sync and (flag := assignment_of(ddp, "require_backward_grad_sync")):
                    model.no_sync = (flag,)
            if model and model.fed < BATCHES_COMPARED and (inputs := _plain(tensors_in((args, kwargs)))):
                model.fed += 1
                me, head = model.rank, (model.group, model.name)
                origin, loader = origin_of(inputs[0]), loaders.latest_loader_stack()
                stack = me.stack_id(loader or model.selected or origin.made or origin.stack or user_stack())
                seed = [torch.initial_seed(), me.stack_id(model.seeded)] if model.seeded and not loader else None
                hand_in_fingerprints(
                    inputs,
                    lambda each: me.write(Fed(*head, digest_of(each), stack, seed)) if all(each) else None,
                    is_ordered=True,
                )
        return original(ddp, *args, **kwargs)

    def no_sync(self, original: Callable[..., Any], ddp: DistributedDataParallel, /) -> Any:
        if not torch.compiler.is_compiling() and (model := wrapped_by(ddp)):
            model.no_sync = user_stack()
        return original(ddp)

    def add_hook(self, original: Callable[..., None], ddp: DistributedDataParallel, state: Any, hook: Any) -> None:
        original(ddp, state, hook)
        if not str(getattr(hook, "__module__", "")).endswith(KEEP_REPLICAS_EQUAL):
            self._choose_to_differ()

    def on_schedule(self, stepped: SchedulerStepped) -> None:
        if rank.current() is not None:
            self._rate_set[stepped.scheduler.optimizer] = user_stack()

    def on_load(self, load: StateLoaded) -> None:
        if core.current.tracks_edits:
            edits.note_edit(load.module.parameters())

    def on_collective(self, collective: Collective) -> None:
        progress = core.of_episode(Progress)
        if collective.role == "gradients" and self._last_sync.get(collective.group) != progress.backward_passes:
            self._last_sync[collective.group] = progress.backward_passes
            self._syncs[collective.group] += 1
        if collective.role == "join":  # Join makes the weights equal again when it ends.
            self._choose_to_differ()
        if collective.role or not collective.tensors:
            return
        tensor = collective.tensors[0]
        storage = next(storages_of(tensor), None)
        # Activations have a row for each sample, and are exchanged within a pass or between the stages of a pipeline.
        is_within_pass = progress.phase in (Phase.FORWARD, Phase.BACKWARD) or collective.operation in POINT_TO_POINT
        has_rows = tensor.dim() > 1 if collective.operation == "all_reduce" else tensor.numel() > 1  # Others come flat.
        self.shares_activations |= is_within_pass and has_rows and tensor.is_floating_point()
        if facts_of(storage).is_trained:
            self._choose_to_differ()
        elif tensor.is_floating_point() and not self._chose_to_differ and can_read():
            self._averaging.on_exchange(tensor)
        if collective.operation == "all_reduce" and storage is not None:
            facts_of(storage).reduced_in = collective.group

    def _choose_to_differ(self) -> None:
        if (me := rank.current()) is not None and not self._chose_to_differ:
            self._chose_to_differ = True
            me.write(ChoseToDiffer())

    def on_step(self, step: Step) -> None:
        me, optimizer = rank.current(), step.optimizer
        if me is None or me.world == 1:
            return
        tracked = self._tracked.get(optimizer) or self._tracked.setdefault(
            optimizer, Tracked(me.new_name("step", user_stack()))
        )
        tracked.steps += 1
        given, wrapped = parameters_of(optimizer), all_wrapped()
        with no_torch_function():
            outline = [*map(id, given), *map(_requires_grad, given), self.shares_activations]
        outline += [(model.name, len(model.moved)) for model in wrapped if model.rank is me]
        is_new, tracked.outline = tracked.outline != outline, outline
        if is_new or tracked.steps <= ALL_UNTIL or tracked.model is None:
            self._choose_parameters(me, tracked, given, wrapped)
        if (group := tracked.group) is None:
            if tracked.steps == 2 and wrapped and _plain(given) and (made := history_of(optimizer).created):
                bus.publish(Unchecked(TRAINED_ALONE.format(os.path.basename(made[0].file), made[0].line)))
            return
        self.group, model = group, tracked.model() if tracked.model else None
        stride = 1 if is_new else _stride(tracked.steps, len(tracked.positions))
        first = tracked.steps % stride
        weights = [given[position] for position in tracked.positions[first::stride]]
        with no_torch_function():
            gradients = [weight.grad for weight in weights]
        latest = core.of_episode(Landmarks)
        stacks = {"step": user_stack(), "forward": _outside_of(model, latest.forward), "backward": latest.backward}
        stacks["no_sync"] = model.no_sync if model and model.skips_sync else ()
        stacks["rate"] = self._rate_set.get(optimizer, ())
        if tracked.steps <= ALL_UNTIL:
            stacks["optimizer"], placement = history_of(optimizer).created, history_of(optimizer).placement
            stacks["loaded"] = placement.stack if placement and placement.by == "load_state_dict" else ()
        for at, weight, gradient in zip(itertools.count(first, stride), weights, gradients):
            stacks[f"w{at}"], stacks[f"g{at}"] = edits.take_edit(weight), edits.take_edit(gradient)
        suspects = {name: me.stack_id(stack) for name, stack in stacks.items() if stack}
        head, count = (group, tracked.name, tracked.steps, self._syncs[group], _rates(optimizer)), len(weights)
        hand_in_fingerprints(
            [*weights, *gradients],
            lambda prints: me.write(Stepped(*head, prints[:count], prints[count:], suspects, first, stride)),
        )

    def _choose_parameters(self, me: Rank, tracked: Tracked, given: list[torch.Tensor], wrapped: list[Wrapped]) -> None:
        """Find which of the optimizer's parameters a group keeps equal, and log their names if they are new."""
        parameters = _plain(given)
        model = next((each for each in wrapped if each.rank is me and _holds_any(each, parameters)), None)
        tracked.group, parameters = (
            (model.group, self._replicated(model, parameters)) if model else _reduced_by_hand(parameters)
        )
        chosen = set(map(id, parameters))
        tracked.model = weakref.ref(model) if model else None
        tracked.positions = [at for at, parameter in enumerate(given) if id(parameter) in chosen]
        members = [len(model.moved) if model else 0, *(id(p) * 2 + p.requires_grad for p in parameters)]
        if tracked.group is not None and tracked.members != members:
            tracked.members = members
            me.write(_definition(me, tracked.name, model, parameters))
            if model:
                self._averaging.watch(model.module)
            for storage in (storage for parameter in parameters for storage in storages_of(parameter)):
                facts_of(storage).is_trained = True

    def _replicated(self, model: Wrapped, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Keep the replicated parameters. Those outside the wrapper are shards if ranks exchange activations."""
        module = model.module()
        inside = set(map(id, module.parameters())) if module is not None else set()
        elsewhere = {key for other in all_wrapped() if other is not model for key in other.synchronised}
        wanted = (p for p in parameters if id(p) in inside or not (self.shares_activations or id(p) in elsewhere))
        return [parameter for parameter in wanted if id(parameter) not in model.ignored]


def _stride(step: int, weights: int) -> int:
    """Return in how many steps each weight has its turn. All ranks must work out the same."""
    most = 1 if step <= ALL_UNTIL else MOST_TURNS if step <= LONG_RUN else MOST_TURNS_IN_LONG_RUN
    return min(most, math.ceil(weights / LEAST_IN_TURN)) or 1


def _rates(optimizer: Optimizer) -> list[float]:
    """Return the learning rates. Those that a GPU holds join the list with the next reading."""
    given = [settings.get("lr", 0) for settings in optimizer.param_groups]
    rates = [float(rate or 0) for rate in given if not isinstance(rate, torch.Tensor)]
    if tensors := [rate.detach().double().flatten().clone() for rate in given if isinstance(rate, torch.Tensor)]:
        hand_in(tensors, rates.extend)
    return rates


def _outside_of(model: Wrapped | None, stack: Stack) -> Stack:
    """Cut the stack back to the call of the model's method, dropping the lines within the model."""
    methods = model.methods if model else set()
    inside = [position for position, site in enumerate(stack[:-1]) if site.code in methods]
    return stack[inside[-1] + 1 :] if inside else stack


def _plain(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Leave out DTensors and their like, which are sharded or hide their data."""
    return [tensor for tensor in tensors if type(tensor) in PLAIN_TYPES]


def _holds_any(model: Wrapped, parameters: Sequence[torch.Tensor]) -> bool:
    if any(id(parameter) in model.synchronised or id(parameter) in model.frozen for parameter in parameters):
        return True
    module = model.module()
    return module is not None and not set(map(id, module.parameters())).isdisjoint(map(id, parameters))


def _reduced_by_hand(parameters: Sequence[torch.Tensor]) -> tuple[int | None, list[torch.Tensor]]:
    """Parameters whose gradients the script all-reduces itself."""
    groups = [facts_of(next(storages_of(p.grad), None)).reduced_in if p.grad is not None else None for p in parameters]
    group = next((group for group in groups if group is not None), None)
    return group, [parameter for parameter, own in zip(parameters, groups, strict=True) if own == group]


def _definition(me: Rank, name: str, model: Wrapped | None, parameters: Sequence[torch.Tensor]) -> ModelDefined:
    module = model.module() if model else core.of_episode(Progress).model
    paths = {id(parameter): path for path, parameter in module.named_parameters()} if module is not None else {}
    names = [paths.get(id(p), f"parameter {at} of the optimizer") for at, p in enumerate(parameters)]
    if model is None or module is None:
        return ModelDefined(name, names, {}, me.stack_id(origin_of(parameters[0]).stack), is_ddp=False)
    unknown = {}
    for at, parameter in enumerate(parameters):
        if id(parameter) in model.frozen:
            unknown[str(at)] = ["unfrozen", me.stack_id(edits.unfreezing_of(parameter))]
        elif id(parameter) in model.moved:
            unknown[str(at)] = ["moved", me.stack_id(model.moved[id(parameter)])]
        elif id(parameter) not in model.synchronised:
            is_inside = id(parameter) in paths
            stack = _assignment_stack(module, paths[id(parameter)]) if is_inside else ()
            unknown[str(at)] = ["added" if is_inside else "outside", me.stack_id(stack or origin_of(parameter).stack)]
    return ModelDefined(name, names, unknown, me.stack_id(model.stack), is_ddp=True)


def _assignment_stack(module: nn.Module, path: str) -> Stack:
    """The line that attached a late parameter, or a module above it, from outside any constructor."""
    return tuple(site for site in assignments_along(module, path) if site.code.co_name != "__init__")[:1]


def install(patches: Patches) -> None:
    replicas = core.of_probe(Replicas)
    patches.wrap(DistributedDataParallel, "forward", replicas.forward)
    patches.wrap(DistributedDataParallel, "no_sync", replicas.no_sync)
    patches.wrap(DistributedDataParallel, "register_comm_hook", replicas.add_hook)
    bus.subscribe(SchedulerStepped, replicas.on_schedule)
    bus.subscribe(RankLeaving, lambda _: core.of_episode(Readings).read())
    bus.subscribe(Collective, replicas.on_collective)
    bus.subscribe(StateLoaded, replicas.on_load)
    bus.subscribe(Step, replicas.on_step)
