"""Find all that a script keeps from step to step, and sum each piece up in a few numbers."""

import functools
import gc
import random
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from torchsan.compat.interception import Unobserved, is_plain_tensor
from torchsan.compat.internals import is_saved_buffer, plain_attributes
from torchsan.findings import Label
from torchsan.probe import core
from torchsan.probe.loop.optimizers import all_optimizers, history_of, parameters_of
from torchsan.probe.loop.progress import Progress
from torchsan.tracing.names import attribute_line, is_users, kind_of, user_variables
from torchsan.tracing.resume.generators import global_states
from torchsan.tracing.resume.records import Kind, Piece
from torchsan.tracing.values import bytes_of, host_copy, line_at, local, pack, tensors_of

SAMPLED_VALUES, MOST_DEPTH, MOST_ITEMS = 6, 4, 4096
COUNTERS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "scale")


def summary(tensor: Tensor) -> list[float]:
    part = local(tensor)
    with Unobserved():
        if not is_plain_tensor(part) or part.is_complex() or not part.numel():
            return []
        flat = part.flatten()
        some = host_copy(flat[:: -(-len(flat) // SAMPLED_VALUES)], torch.float64).tolist()
        return some if len(flat) == 1 else [float(flat.float().norm()), *some]


class Scattered:
    """The script's own objects, wherever a framework keeps them. The search is slow, so it is made once."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] | None = None

    def forget(self) -> None:
        gc.collect()  # An optimizer that has been replaced lives on in a cycle with its scheduler.
        self._found = None

    def objects(self) -> list[Any]:
        if self._found is None:
            self._found = [weakref.ref(each) for each in gc.get_objects() if _is_wanted(kind_of(each))]
        alive = [each for reference in self._found if (each := reference()) is not None]
        return sorted(alive, key=lambda each: (isinstance(each, nn.Module), type(each).__qualname__))


class Snapshot:
    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        self.random = global_states()
        self._seen: set[int] = set()
        self._add_optimizers(all_optimizers())
        for variable in user_variables():
            self._visit(*variable)
        taken: Counter[str] = Counter()
        for each in core.of_episode(Scattered).objects():
            if id(each) not in self._seen:
                taken[name := type(each).__name__] += 1
                self._visit(name + f" #{taken[name]}" * (taken[name] > 1), each, None)

    def checksums(self) -> dict[str, int]:
        contents = {
            name: bytes_of(each) if isinstance(each, Tensor) else pack(each) for name, each in self.random.items()
        }
        return {name: zlib.crc32(content) for name, content in contents.items()}

    def _add_optimizers(self, optimizers: list[Optimizer]) -> None:
        weights, model = parameters_of(*optimizers), core.of_episode(Progress).model
        names = {id(tensor): name for name, tensor in ({} if model is None else tensors_of(model)).items()}
        values = {f"{place} {names.get(id(each), '')}".strip(): summary(each) for place, each in enumerate(weights)}
        self.pieces["the weights"] = Piece(Kind.WEIGHTS, values, None)
        self._trained, self._shapes = set(map(id, weights)), Counter(each.shape for each in weights)
        held = [*weights, *(each.grad for each in weights if each.grad is not None)]
        for number, optimizer in enumerate(optimizers):
            state = {
                f"{key}:{place}": value
                for place, weight in enumerate(parameters_of(optimizer))
                for key, value in optimizer.state.get(weight, {}).items()
                if isinstance(value, Tensor | int | float)
            }
            held += [value for value in state.values() if isinstance(value, Tensor)]
            history, name = history_of(optimizer), type(optimizer).__name__ + f" #{number + 1}" * bool(number)
            loaded = history.placement.stack if history.placement and history.placement.by == "load_state_dict" else ()
            values = {key: summary(each) if isinstance(each, Tensor) else [float(each)] for key, each in state.items()}
            self.pieces[name] = Piece(Kind.OPTIMIZER, values, line_at(history.created), loaded=line_at(loaded))
            for place, group in enumerate(optimizer.param_groups):
                settings = {key: each for key, each in group.items() if type(each) in (int, float) and "lr" not in key}
                for key, each in settings.items():
                    piece = Piece(Kind.NUMBER, {"": [float(each)]}, line_at(history.created), name)
                    self.pieces[f"{name}.param_groups[{place}][{key!r}]"] = piece
        self._live = set(map(_address, held))

    def _visit(self, name: str, value: Any, made: Label | None, owner: str = "", depth: int = 0) -> None:
        kind: Any = type(value)
        if kind in (bool, int, float) or kind.__name__ == "float64":
            self.pieces[name] = Piece(Kind.NUMBER, {"": [float(value)]}, made, owner)
            return
        if id(value) in self._seen or depth > MOST_DEPTH or issubclass(kind, (str, type, ModuleType, Optimizer)):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._add_tensors(name, {"": value}, made, owner)
        elif isinstance(value, torch.Generator | random.Random):
            self.random[name] = (
                value.get_state() if isinstance(value, torch.Generator) else random.Random.getstate(value)
            )
        elif kind.__module__.startswith("numpy.random"):
            self.random[name] = value
        elif issubclass(kind, LRScheduler | torch.amp.GradScaler):
            self._add_counters(name, value, made)
        elif kind in (list, deque) and len(value) < MOST_ITEMS and all(isinstance(each, int | float) for each in value):
            self.pieces[name] = Piece(Kind.NUMBER, {"": [len(value), float(sum(value))]}, made, owner)
        elif kind.__name__ == "ndarray" and value.dtype.kind in "fi" and value.size < MOST_ITEMS:
            self.pieces[name] = Piece(Kind.TENSOR, {"": [float(abs(value).sum()), float(value.sum())]}, made, owner)
        elif kind in (list, tuple, deque) or issubclass(kind, dict):
            items = (
                [*(value.items() if isinstance(value, dict) else enumerate(value))] if len(value) < MOST_ITEMS else []
            )
            self._add_tensors(name, {str(key): each for key, each in items if isinstance(each, Tensor)}, made, owner)
            for key, each in items if len(items) <= 32 else ():
                if not isinstance(each, Tensor) and (isinstance(value, dict) or not isinstance(each, int | float)):
                    self._visit(f"{name}[{key!r}]", each, made, owner, depth + 1)
        elif isinstance(value, nn.Module):
            self._add_module(name, value, made, depth)
        elif is_users(kind) or hasattr(kind, "state_dict"):
            self._add_attributes(name, value, getattr(value, "__dict__", {}), made, depth)

    def _add_attributes(
        self, name: str, thing: object, held: Mapping[str, Any], made: Label | None, depth: int
    ) -> None:
        for key, each in list(held.items()):
            self._visit(f"{name}.{key}", each, attribute_line(kind_of(thing), key) or made, name, depth + 1)

    def _add_counters(self, name: str, thing: Any, made: Label | None) -> None:
        is_scaler = isinstance(thing, torch.amp.GradScaler)
        state = thing.state_dict() if is_scaler else {} if type(thing) is ExponentialLR else vars(thing)
        values = {key: [float(state[key])] for key in COUNTERS if key in state}
        made = made if is_scaler else line_at(history_of(thing.optimizer).scheduled) or made
        self.pieces[name] = Piece(Kind.SCALER if is_scaler else Kind.SCHEDULE, values, made)

    def _add_module(self, name: str, module: nn.Module, made: Label | None, depth: int) -> None:
        is_trained = any(id(each) in self._trained for each in module.parameters())
        self._add_tensors(f"{name}.parameters()", dict(module.named_parameters()), made, name, is_saved=is_trained)
        for path, part in module.named_modules(prefix=name):
            if part is module or id(part) not in self._seen:
                self._seen.add(id(part))
                for key, buffer in part.named_buffers(recurse=False):
                    where, is_saved = (
                        attribute_line(kind_of(part), key) or made,
                        is_trained and is_saved_buffer(part, key),
                    )
                    self._add_tensors(f"{path}.{key}", {"": buffer}, where, name, is_saved=is_saved)
                if is_users(kind_of(part)):
                    self._add_attributes(path, part, plain_attributes(part), made, depth)

    def _add_tensors(
        self, name: str, tensors: dict[str, Tensor], made: Label | None, owner: str, *, is_saved: bool = False
    ) -> None:
        tensors = {key: each for key, each in tensors.items() if _address(each) not in self._live}
        self._live |= set(map(_address, tensors.values()))
        if tensors:
            alike = Counter(each.shape for each in tensors.values()) & self._shapes
            is_average = alike.total() > self._shapes.total() / 2
            kind = Kind.AVERAGE if is_average else Kind.BUFFERS if is_saved else Kind.TENSOR
            self.pieces[name] = Piece(kind, {key: summary(each) for key, each in tensors.items()}, made, owner)


def _address(tensor: Tensor) -> int:
    with Unobserved():
        return part.data_ptr() if is_plain_tensor(part := local(tensor)) else 0


@functools.cache
def _is_wanted(kind: type) -> bool:
    is_known = issubclass(kind, LRScheduler | torch.amp.GradScaler)
    return bool(kind.__weakrefoffset__) and (is_known or (is_users(kind) and not issubclass(kind, Tensor)))
