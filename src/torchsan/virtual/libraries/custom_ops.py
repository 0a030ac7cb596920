"""Call an operator's CUDA kernel that is written in Python. The dispatcher sees CPU tensors, and would not."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchsan.compat.dispatcher import PYTHON, KeySet, Operator
from torchsan.compat.internals import TensorBase
from torchsan.probe.operators import BELOW
from torchsan.probe.patches import Patches
from torchsan.virtual.operands import OperatorCall


def _choose(operator: Operator, on_gpu: Callable[..., Any], keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    call = OperatorCall(operator, keys & BELOW, args, kwargs)
    is_ours = not call.keys.has(PYTHON) and any(t.is_cuda and TensorBase.is_cpu.__get__(t) for t in call.tensors())
    return on_gpu(*args, **kwargs) if is_ours else call.run()


def _impl(
    original: Callable[..., None], library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> None:
    original(library, op_name, fn, dispatch_key, **options)
    is_plain = not options.get("with_keyset") and fn is not torch.library.fallthrough_kernel
    if (dispatch_key or library.dispatch_key) == "CUDA" and library.ns != "aten" and is_plain:
        name = (op_name if isinstance(op_name, str) else op_name.name()).rpartition("::")[2]
        kernel = functools.partial(_choose, Operator(f"{library.ns}::{name}"), fn)
        original(library, op_name, kernel, "Fake", with_keyset=True, allow_override=True)


def install(patches: Patches) -> None:
    patches.wrap(torch.library.Library, "impl", _impl)
