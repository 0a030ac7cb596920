"""The private parts of torch that the recorder of `diff` needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchsan.compat.dispatcher import INNER, OUTER, KeySet
from torchsan.compat.modes import running_node

C: Any = torch._C
COMPILER = "torch._inductor.compile_fx"
_AUTOGRAD = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")


def _keys(*keys: Any) -> Any:
    found = C.DispatchKeySet(C.DispatchKey.Undefined)
    for key in keys:
        found = found | C.DispatchKeySet(C._parse_dispatch_key(key) if isinstance(key, str) else key)
    return found


_ABOVE_KERNELS = _keys(INNER, OUTER, "AutocastCPU", "AutocastCUDA", "Tracer", "Python", "PythonTLSSnapshot", *_AUTOGRAD)
_PLAIN_BACKENDS = (C.DispatchKey.CPU, C.DispatchKey.CUDA)
_BACKENDS = C._dispatch_keyset_full_after(C.DispatchKey.BackendSelect)
_WRAPPERS = (C.DispatchKey.Python, C.DispatchKey.Functionalize, C.DispatchKey.FuncTorchBatched)
_is_plain: dict[int, bool] = {}

is_inside_transform: Callable[[], bool] = C._are_functorch_transforms_active


def is_plain(keys: KeySet) -> bool:
    """Whether these are the keys of dense tensors that hold their own values, on the CPU or a GPU."""
    bits = keys.raw_repr()
    if bits not in _is_plain:
        is_dense = (keys & _BACKENDS).highestPriorityTypeId() in _PLAIN_BACKENDS
        _is_plain[bits] = is_dense and not any(map(keys.has, _WRAPPERS))
    return _is_plain[bits]


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return is_plain(C._dispatch_keys(tensor))


class Unobserved:
    """Send ops straight to their kernels: past autograd, autocast, modes and torchsan itself."""

    def __enter__(self) -> None:
        self._keys, self._functions = C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: object) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


def observed_again() -> contextlib.AbstractContextManager[None]:
    """Allow our own dispatch key again, from inside `Unobserved`."""
    included, excluded = C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()
    guard: contextlib.AbstractContextManager[None] = C._ForceDispatchKeyGuard(included, excluded - _keys(INNER))
    return guard


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Switch autograd back on, to differentiate from within a kernel."""
    included, excluded = C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set()
    # The script's hooks, such as those of checkpointing, are not for our tensors.
    no_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with C._ForceDispatchKeyGuard(included, excluded - _keys(*_AUTOGRAD)), torch.enable_grad(), no_hooks:
        yield


def is_on_real_gpu(tensor: torch.Tensor) -> bool:
    """Whether a real GPU holds the tensor. `is_cuda` is true on a virtual GPU too."""
    return not tensor.is_cpu and bool(C._dispatch_keys(tensor).has(C.DispatchKey.CUDA))


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = running_node()
    return None if node is None else int(node._sequence_nr())


def hide_from_compiler(function: Callable[..., Any], *, with_callees: bool = True) -> None:
    """Keep `torch.compile` from tracing this function, and by default what it calls."""
    frames = C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    callees = skip if with_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))


def product_precision(*, on_gpu: bool, is_matmul: bool) -> str:
    """Return the precision of float32 matrix products: "tf32", "bf16", or anything else for float32 itself."""
    backend = "cuda" if on_gpu else "mkldnn"
    return str(C._get_fp32_precision_getter(backend, "matmul" if is_matmul else "conv"))


def compile_with_eager_draws() -> None:
    from torch._inductor import config

    config.fallback_random = True
