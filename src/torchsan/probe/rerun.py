"""Ask what a DataParallel call does with other inputs, without changing the run.

The module runs once more, as a throwaway copy on the first GPU, with its output silenced and the generators restored.
Only what it does to globals or files would last.
"""

import contextlib
import copy
import io
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchsan.compat.internals import tree_leaves, tree_map
from torchsan.probe import bus
from torchsan.probe.data_parallel import moved_to
from torchsan.probe.frames import Owner, Site, owner_of, user_stack
from torchsan.probe.parallel_call import Arguments, ParallelCall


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
    returned_at: Site | None = None


def rerun(call: ParallelCall, arguments: Arguments) -> Rerun:
    record = Rerun()
    with bus.muted(), _no_trace_left(call.device_ids[0]):
        module = _throwaway(call.module)
        args, kwargs = tree_map(_cloned, moved_to(call.device_ids[0], tuple(arguments)))
        try:
            with _Recorder(record):
                record.output = module(*args, **kwargs)
        except Exception as error:
            record.error = error
    return record


@contextlib.contextmanager
def _no_trace_left(device: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[device]))
        stack.enter_context(torch.cuda.device(device))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def _throwaway(module: nn.Module) -> nn.Module:
    """`deepcopy` refuses a module that holds a tensor with a graph, a lock or an open file."""
    twin = object.__new__(type(module))
    state = vars(twin)
    for name, value in vars(module).items():
        state[name] = copy.copy(value) if isinstance(value, list | dict | set) else _cloned(value)
    for table in "_forward_hooks", "_forward_pre_hooks":  # The user's would collect one batch too many.
        state[table] = type(state[table])((key, hook) for key, hook in state[table].items() if _is_torchs(hook))
    for table in "_parameters", "_buffers":
        state[table] = {name: _cloned(tensor) for name, tensor in state[table].items()}
    state["_modules"] = {
        name: child if child is None else _throwaway(child) for name, child in state["_modules"].items()
    }
    return twin


def _is_torchs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.")


def _cloned(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return nn.Parameter(value.detach().clone(), value.requires_grad)
    return value.clone() if isinstance(value, torch.Tensor) else value


class _Recorder(TorchFunctionMode):
    def __init__(self, record: Rerun) -> None:
        super().__init__()
        self._record = record

    def __enter__(self) -> Any:
        self._profiler = sys.getprofile()
        if self._profiler is None:
            sys.setprofile(self._on_frame)
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self._profiler is None:
            sys.setprofile(None)

    def _on_frame(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and owner_of(frame.f_code.co_filename) is Owner.USER:
            self._record.returned_at = Site(frame.f_code, frame.f_lasti)  # The outermost frame returns last.

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if stack := user_stack():
            self._record.sizes_given.append((stack[0], [leaf for leaf in tree_leaves(args) if type(leaf) is int]))
        result = func(*args, **(kwargs or {}))
        if stack:
            leaves = [result, *tree_leaves(result)] if isinstance(result, list) else tree_leaves(result)
            values = [leaf.shape if isinstance(leaf, torch.Tensor) and not leaf.is_nested else leaf for leaf in leaves]
            self._record.results.append(Result(stack[0], values))
        return result
