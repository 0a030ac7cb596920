"""Run a DataParallel call again with other inputs, without changing the run.

The module runs as a throwaway copy on the first GPU, without the user's hooks and with its output silenced. Random
state and the globals and class attributes that it names are put back. What it does to files that it opens, to closures
or to a library's objects would last.
"""

import contextlib
import copy
import dis
import functools
import io
import logging
import random
import sys
import warnings
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchsan.compat.internals import no_torch_function, own_forward_hooks, tree_leaves
from torchsan.probe import bus
from torchsan.probe.code.frames import Owner, Site, owner_of, user_stack
from torchsan.probe.dataparallel.data_parallel import moved_to, watch_sequence_layers
from torchsan.probe.dataparallel.parallel_call import Arguments, ParallelCall, SequenceInput
from torchsan.probe.patches import Patches

T = TypeVar("T")
NUMPY_STATE = ("numpy.ndarray", "numpy.random.")


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    is_weight = isinstance(tensor, nn.Parameter)
    return nn.Parameter(tensor.detach().clone(), tensor.requires_grad) if is_weight else tensor.clone()


class Copies(dict[int, tuple[Any, Any]]):
    """By an original's id: its copy, and the original, which keeps that id in use."""

    def __init__(self, of_tensor: Callable[[torch.Tensor], torch.Tensor] = _clone) -> None:
        self.of_tensor = of_tensor


class Result(NamedTuple):
    """What one call into torch returned, with each tensor as its shape."""

    site: Site
    values: list[Any]


@dataclass
class Rerun:
    output: Any = None
    error: Exception | None = None
    results: list[Result] = field(default_factory=list)
    sizes_given: list[tuple[Site, list[int]]] = field(default_factory=list)
    """The integers among each call's arguments."""
    sizes_passed: list[tuple[Site, CodeType, list[int]]] = field(default_factory=list)
    """The same for each call of a function of the user's, with that function."""
    sequence_inputs: list[SequenceInput] = field(default_factory=list)
    returned_at: Site | None = None
    lacks_input_hooks: bool = False
    """The user has forward pre-hooks, which were left out and may have changed what the layers get."""


def rerun(call: ParallelCall, arguments: Arguments, alter: Callable[[nn.Module], object] | None = None) -> Rerun:
    """Run a copy of the call's module on these arguments. `alter` is applied to each part of the copy first."""
    record, copies = Rerun(), Copies()
    with bus.muted(), contextlib.ExitStack() as undo:
        _leave_no_trace(undo, call.device_ids)
        try:
            module, args, kwargs = _throwaway((call.module, *moved_to(call.device_ids[0], tuple(arguments))), copies)
            for part in module.modules():
                before, after = own_forward_hooks(part)
                record.lacks_input_hooks |= _drop_users_hooks(before)
                _drop_users_hooks(after)
                if alter:
                    alter(part)
            undo.callback(watch_sequence_layers(module, record.sequence_inputs).undo)
            with _Recorder(record, undo, copies):
                record.output = module(*args, **kwargs)
        except Exception as error:
            record.error = error
            error.__traceback__ = error.__cause__ = error.__context__ = None  # Its frames hold the activations.
    return record


def run_copy(module: nn.Module, arguments: Arguments, run: Callable[..., T], copies: Copies | None = None) -> T:
    """Give `run` a copy of any module and of its arguments, and put back what it changes besides them."""
    copies = Copies() if copies is None else copies
    with bus.muted(), contextlib.ExitStack() as undo:
        _leave_no_trace(undo, sorted({each.get_device() for each in module.parameters() if each.is_cuda}))
        twin, args, kwargs = _throwaway((module, *arguments), copies)
        for part in twin.modules():
            for hooks in own_forward_hooks(part):
                _drop_users_hooks(hooks)
        with _Recorder(Rerun(), undo, copies):
            return run(twin, args, kwargs)


def _leave_no_trace(undo: contextlib.ExitStack, devices: list[int]) -> None:
    undo.callback(random.setstate, random.getstate())
    if numpy_random := sys.modules.get("numpy.random"):
        undo.callback(numpy_random.set_state, numpy_random.get_state())
    undo.enter_context(torch.random.fork_rng(devices=devices))
    undo.enter_context(torch.cuda.device(devices[0]) if devices else contextlib.nullcontext())
    undo.enter_context(warnings.catch_warnings(action="ignore"))
    undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
    undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
    undo.callback(logging.disable, logging.root.manager.disable)
    logging.disable()
    patches = Patches()
    undo.callback(patches.undo)
    patches.set(nn.modules.module, _global_forward_hooks=OrderedDict(), _global_forward_pre_hooks=OrderedDict())


def _throwaway(value: Any, copies: Copies) -> Any:
    """Copy modules, tensors, arrays, generators, containers and the user's own objects, and share the rest.

    `deepcopy` refuses a module that holds a tensor with a graph, a lock or an open file.
    """
    if id(value) in copies:
        return copies[id(value)][0]
    kind, twin = type(value), value
    if isinstance(value, torch.Tensor):
        twin = copies.of_tensor(value)
    elif isinstance(value, random.Random) or f"{kind.__module__}.{kind.__name__}".startswith(NUMPY_STATE):
        twin = copy.deepcopy(value)
    elif kind is MethodType:
        twin = MethodType(value.__func__, _throwaway(value.__self__, copies))
    elif kind is tuple:
        twin = tuple(_throwaway(item, copies) for item in value)
    elif isinstance(value, set):
        twin = value.copy()
    elif isinstance(value, dict | list | deque):
        with contextlib.suppress(Exception):  # A subclass may be frozen, or refuse to be copied.
            twin = copy.copy(value)
            copies[id(value)] = twin, value
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (copied := _throwaway(item, copies)) is not item:
                    twin[key] = copied
    elif isinstance(value, nn.Module) or is_record(value):
        twin = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        copies[id(value)] = twin, value
        vars(twin).update({name: _throwaway(item, copies) for name, item in vars(value).items()})
    elif isinstance(value, Iterator):  # It can be neither copied nor put back, so its stand-in is empty.
        twin = io.StringIO() if isinstance(value, io.IOBase) else iter(())
    if twin is not value:
        copies[id(value)] = twin, value
    return twin


def is_record(value: Any) -> bool:
    """Whether the value is a namespace, or is of a class of the user's and has all its state in its `__dict__`."""
    kind: Any = type(value)
    code = getattr(kind.__init__, "__code__", None)
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__") and not hasattr(kind, "__del__")
    is_users = hasattr(kind, "__dataclass_fields__") or (code is not None and owner_of(code.co_filename) is Owner.USER)
    return (is_plain and is_users) or kind in (SimpleNamespace, Namespace)


def _is_users_class(value: Any) -> bool:
    methods = vars(value).values() if issubclass(type(value), type) else ()
    return any(type(each) is FunctionType and owner_of(each.__code__.co_filename) is Owner.USER for each in methods)


def _drop_users_hooks(hooks: dict[int, Any]) -> bool:
    """Remove the hooks that are not torch's, which would collect one batch too many. Return whether there were any."""
    users = [key for key, hook in hooks.items() if not str(getattr(hook, "__module__", "")).startswith("torch.")]
    for key in users:
        del hooks[key]
    return bool(users)


class _Recorder(TorchFunctionMode):
    """Records what the module does, and has `undo` put back the globals and generators that it reaches for."""

    def __init__(self, record: Rerun, undo: contextlib.ExitStack, copies: Copies) -> None:
        super().__init__()
        self._record, self._undo, self._copies = record, undo, copies
        self._swapped: set[tuple[int, str]] = set()

    def __enter__(self) -> Any:
        if sys.getprofile() is None:
            self._undo.callback(sys.setprofile, None)
            sys.setprofile(self._on_frame)
        return super().__enter__()

    def _on_frame(self, frame: FrameType, event: str, _: Any) -> None:
        if owner_of(frame.f_code.co_filename) is not Owner.USER:
            return
        if event == "return":
            self._record.returned_at = Site(frame.f_code, frame.f_lasti)  # The outermost frame returns last.
        elif event == "call":
            if (caller := frame.f_back) and owner_of(caller.f_code.co_filename) is Owner.USER:
                numbers = [each for each in frame.f_locals.values() if type(each) is int]
                self._record.sizes_passed.append((Site(caller.f_code, caller.f_lasti), frame.f_code, numbers))
            scope = frame.f_globals
            for name in scope.keys() & {i.argval for i in dis.get_instructions(frame.f_code) if "GLOBAL" in i.opname}:
                self._swap(scope, name, scope[name], scope.__setitem__)
            first = [type(frame.f_locals.get(name)) for name in frame.f_code.co_varnames[:1]]
            for kind in filter(_is_users_class, (*first, *map(scope.get, frame.f_code.co_names))):
                for name in vars(kind).keys() & frame.f_code.co_names:
                    self._swap(kind, name, vars(kind)[name], functools.partial(type.__setattr__, kind))

    def _swap(self, owner: object, name: str, value: Any, put: Callable[[str, Any], None]) -> None:
        if (id(owner), name) not in self._swapped and not name.startswith("__"):
            self._swapped.add((id(owner), name))
            self._undo.callback(put, name, value)
            with no_torch_function():
                put(name, _throwaway(value, self._copies))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if generator := (kwargs or {}).get("generator"):
            # A state that is made within a call for a virtual GPU would be taken for that GPU's.
            self._undo.callback(lambda before: generator.set_state(before.get_state()), generator.clone_state())
        if stack := user_stack():
            self._record.sizes_given.append((stack[0], [leaf for leaf in tree_leaves(args) if type(leaf) is int]))
        result = func(*args, **(kwargs or {}))
        if stack:
            leaves = [result, *tree_leaves(result)] if isinstance(result, list) else tree_leaves(result)
            values = [leaf.shape if isinstance(leaf, torch.Tensor) and not leaf.is_nested else leaf for leaf in leaves]
            self._record.results.append(Result(stack[0], values))
        return result
