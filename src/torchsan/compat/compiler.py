"""Private torch API for the calls of compiled code."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchsan.compat.interception import hide_from_compiler
from torchsan.compat.internals import COMPILED_CALL

MODULE_CALLS = ("_wrapped_call_impl", "_call_impl", "forward")
frame_callback: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""It gives None only outside a compiled call: False where Dynamo has stopped compiling, and runs what it has."""


def is_in_compiled_code() -> bool:
    """Whether this is being traced, or runs within a compiled call, be it in a frame that is left to Python."""
    return torch.compiler.is_compiling() or frame_callback() is not None


def evaluator() -> Any:
    return importlib.import_module("torch._dynamo.eval_frame")


def trace_rules() -> Any:
    """Return the module whose `check` says, of a function or of a frame's code, that it is not to be compiled."""
    return importlib.import_module("torch._dynamo.trace_rules")


def context_class() -> Any:
    """Return the class whose instances are called to make a compiled function."""
    return evaluator()._TorchDynamoContext


def is_switched_off() -> bool:
    """Whether compiled functions run as they are written: by a stance, or by `TORCH_COMPILE_DISABLE=1`."""
    dynamo = evaluator()
    return bool(dynamo._stance.stance == "force_eager" or dynamo.config.disable)


def is_compiled_function(made: object) -> bool:
    return bool(getattr(getattr(made, "__code__", None), "co_name", None) == COMPILED_CALL)


def uncompiled(compiled: Any) -> Any:
    """Return the module whose call this is, or else the function."""
    function = compiled._torchdynamo_orig_callable
    owner = getattr(function, "__self__", None) if getattr(function, "__name__", "") in MODULE_CALLS else None
    modules = (each for each in (owner, getattr(function, "__wrapped__", None)) if isinstance(each, nn.Module))
    return next(modules, function)


def pass_for_compiled(wrapper: Any, compiled: Callable[..., Any]) -> Any:
    """Have the compiler take the wrapper for the compiled function, which it unwraps when it meets one."""
    functools.update_wrapper(wrapper, compiled)
    wrapper._torchdynamo_wrapper_id = id(wrapper)
    hide_from_compiler(wrapper, with_callees=False)
    return wrapper


def after_losses_backward(put: Callable[..., None], listener: Callable[[list[torch.Tensor]], object]) -> None:
    """Call the listener, uncompiled, after each backward pass from scalars. Its graphs break there anyway."""
    engine = torch.autograd._engine_run_backward

    def tell(roots: Any, accumulate_grad: bool = False, **_: object) -> None:
        if accumulate_grad and all(isinstance(each, torch.Tensor) and each.numel() == 1 for each in roots):
            listener(list(roots))

    def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
        result = engine(roots, *args, **kwargs)
        tell(roots, **kwargs)
        return result

    hide_from_compiler(tell)
    hide_from_compiler(run, with_callees=False)
    put(torch.autograd, _engine_run_backward=run)
