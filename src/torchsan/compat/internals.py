"""Names for the private parts of tensors, modules and autograd."""

import gc
import weakref
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

import torch
from torch.utils import _device, _pytree
from torch.utils.data._utils import fetch, pin_memory

from torchsan.compat import torch_2_9

C: Any = torch._C
TensorBase: Any = C.TensorBase
StorageBase: Any = C.StorageBase
LoaderIterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
no_torch_function: Any = C.DisableTorchFunction

is_transformed: Callable[[torch.Tensor], bool] = C._functorch.is_functorch_wrapped_tensor
tree_leaves: Callable[..., list[Any]] = _pytree.tree_leaves
device_constructors: Callable[[], set[Any]] = _device._device_constructors

foreach_norm: Callable[..., Any] = torch._foreach_norm
flatten_all: Callable[[list[torch.Tensor]], torch.Tensor] = C._nn.flatten_dense_tensors
schemas_named: Callable[[str], list[Any]] = C._jit_get_schemas_for_operator
BatchNorm: type = torch.nn.modules.batchnorm._BatchNorm
BATCH_FETCHERS = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
pin_batch: Callable[[Any], Any] = pin_memory.pin_memory
MapFetcher: Any = fetch._MapDatasetFetcher
Dropout: Any = torch.nn.modules.dropout._DropoutNd
pickling_helpers: Any = torch._utils

# Getters that run in C, so that a hot path gains no Python call.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_modules")
own_forward_hooks: Callable[[torch.nn.Module], tuple[Any, Any]] = attrgetter("_forward_pre_hooks", "_forward_hooks")
index_sampler_property: Callable[[type], Any] = attrgetter("_index_sampler")
schema_of_overload: Callable[[Any], Any] = attrgetter("_schema")
entry_of_overload: Callable[[Any], Callable[..., Any]] = attrgetter("_op")
number_of_node: Callable[[Any], int] = methodcaller("_sequence_nr")

# Keys in a module's `__dict__`.
CHILDREN_KEY, REPLICA_KEY = "_modules", "_is_replica"
MODULE_TABLES = "_parameters", "_buffers", CHILDREN_KEY

# The functions of torch by which a frame is recognised.
WORKER_LOOP, RECEIVE_OBJECT = "_worker_loop", "_tensor_to_object"
COMPILED_CALL = "compile_wrapper"
HOOK_MARKER = "BackwardHookFunction"
FUNCTIONAL_COLLECTIVES = "_functional_collectives.py"
FSDP_GATHERING = {
    "torch.distributed.fsdp._runtime_utils": ("_unshard", "_reshard"),
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": tuple(
        f"FSDPParamGroup.{name}" for name in ("lazy_init", "unshard", "wait_for_unshard", "reshard")
    ),
}
"""By module, the functions in which FSDP gathers and frees its weights."""
DDP_SYNC_BUFFERS, DDP_PRE_FORWARD = "_sync_buffers", "_pre_forward"
ENGINE_CODE: CodeType = torch.autograd.graph._engine_run_backward.__code__
MODULE_CALL_CODE: CodeType = torch.nn.Module._call_impl.__code__
BROADCAST_OF_BUFFERS = "_broadcast_coalesced"
STEP_WRAPPER_CODE: CodeType = next(
    constant
    for constant in torch.optim.Optimizer.profile_hook_step.__code__.co_consts
    if isinstance(constant, CodeType)
)


def tree_map(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Map a function over a tree's leaves. torch's own version leaves a reference cycle that keeps them alive."""
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(tree))
    if node is None or (is_leaf and is_leaf(tree)):
        return function(tree)
    children, context = node.flatten_fn(tree)
    return node.unflatten_fn([tree_map(function, child, is_leaf) for child in children], context)


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold the data of one without a storage of its own, values first."""
    if is_transformed(tensor):
        return [C._functorch.get_unwrapped(tensor)]
    with no_torch_function():
        if tensor.layout == torch.sparse_coo:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return []


def contents_of(wrapper: Any) -> list[torch.Tensor]:
    """The tensors inside a wrapper subclass such as DTensor, or none."""
    if not hasattr(wrapper, "__tensor_flatten__"):
        return []
    inside = (getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0])
    return [tensor for tensor in inside if isinstance(tensor, torch.Tensor)]


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's values on this rank, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def with_contents(wrapper: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return a wrapper such as DTensor anew, with no graph, and with each tensor inside it changed."""
    names, context = wrapper.__tensor_flatten__()
    inside = {name: getattr(wrapper, name) for name in names}
    inside = {name: change(held) if isinstance(held, torch.Tensor) else held for name, held in inside.items()}
    changed: torch.Tensor = type(wrapper).__tensor_unflatten__(inside, context, wrapper.shape, wrapper.stride())
    return changed.detach()


def default_device() -> torch.device | None:
    """Return the default device. `torch.get_default_device()` calls a factory, so a factory cannot use it."""
    for position in reversed(range(C._len_torch_function_stack())):
        if isinstance(mode := C._get_function_stack_at(position), _device.DeviceContext):
            return mode.device
    return None


def treat_as_builtin(function: Any, operator: str) -> None:
    """Let TorchScript compile calls of a Python stand-in as the operator that it stands in for."""
    torch.jit._builtins._register_builtin(function, operator)
    # The table goes by ids, and another function may get this one's.
    weakref.finalize(function, torch.jit._builtins._get_builtin_table().pop, id(function), None).atexit = False


def script_as(stand_in: Any, original: Any) -> None:
    """Let TorchScript compile a stand-in as the original's operator, if it knows one."""
    if operator := torch.jit._builtins._find_builtin(original):
        treat_as_builtin(stand_in, operator)


def is_inside_torchscript() -> bool:
    return bool(C._profiler.symbolize_tracebacks([C._profiler.gather_traceback(False, True, False)])[0])


def import_compiler() -> None:
    import torch._dynamo  # noqa: F401


def is_in_backward() -> bool:
    return bool(C._current_graph_task_id() != -1)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def finished_work(tensors: list[torch.Tensor]) -> Any:
    future = torch.futures.Future[list[torch.Tensor]]()
    future.set_result(tensors)
    return C._distributed_c10d._create_work_from_future(future)


def batches_yielded(iterator: Any) -> int:
    return int(iterator._num_yielded)


def collation_of(iterator: Any) -> tuple[Any, bool]:
    """Return a loader iterator's `collate_fn`, and whether that is given lists of samples."""
    return iterator._collate_fn, iterator._auto_collation


def set_collation(iterator: Any, collate: Callable[[Any], Any]) -> None:
    iterator._collate_fn = collate


def loss_scale_of(scaler: Any) -> torch.Tensor | None:
    """Return a GradScaler's scale as a tensor, without the wait that `get_scale` costs."""
    return getattr(scaler, "_scale", None)


def is_still_scaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Whether the scaler has yet to unscale this optimizer's gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is None or state["stage"].name == "READY"


def has_parts(module: torch.nn.Module) -> bool:
    """Whether the module has parameters or submodules of its own. This is quicker than listing them."""
    state = vars(module)
    return bool(state.get("_modules") or state.get("_parameters"))


def shapes_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the shapes of the plain, dense tensors among the values, unseen by any mode."""
    with no_torch_function():
        return tuple([each.shape for each in values if type(each) is torch.Tensor and not each.is_nested])


def gradient_hooks_of(weight: torch.Tensor) -> list[list[Any]]:
    """Return the hooks that run before a weight's gradient is accumulated, and those that run after."""
    return [list((hooks or {}).values()) for hooks in (weight._backward_hooks, weight._post_accumulate_grad_hooks)]


def backward_hooks_of(module: torch.nn.Module) -> list[list[Any]]:
    """Return the hooks that run before a module's backward, and the full ones that run after."""
    return [module._get_backward_pre_hooks(), module._get_backward_hooks()[0]]


def is_flat_shard(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 has flattened it, so that each rank holds another part."""
    return getattr(parameter, "_fsdp_flattened", False)


def is_replica(module: torch.nn.Module) -> bool:
    return REPLICA_KEY in vars(module)


def is_buffer(module: torch.nn.Module, name: str) -> bool:
    return name in vars(module).get("_buffers", ())


def is_saved_buffer(module: torch.nn.Module, name: str) -> bool:
    return is_buffer(module, name) and name not in module._non_persistent_buffers_set


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """What a module holds besides torch's own bookkeeping."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def leaf_behind_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the leaf of which this tensor is only a copy, or a copy of a copy."""
    node: Any = tensor.grad_fn
    while node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return None if node is tensor.grad_fn else getattr(node, "variable", None)


_BOOKKEEPING = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_former_parameters"}


def is_in_function_forward() -> bool:
    """Whether the `forward` of an autograd Function is running. Autograd switches both kinds of gradient off there."""
    return not torch._C._is_fwd_grad_enabled()


def clear_default_device() -> None:
    """Go back to the CPU. In torch 2.9, `get_default_device` fails after `set_default_device(None)` alone."""
    torch.set_default_device(None)
    del torch._GLOBAL_DEVICE_CONTEXT.device_context


def all_tensors() -> list[torch.Tensor]:
    """Return the plain tensors and parameters that have a Python object."""
    found = [each for each in gc.get_objects() if type(each) is torch.Tensor or type(each) is torch.nn.Parameter]
    return list(filter(torch_2_9.take_back, found)) if torch_2_9.IS_INSTALLED else found


def all_storages() -> list[torch.UntypedStorage]:
    return [each for each in chain(gc.get_objects(), torch_2_9.hidden_storages) if type(each) is torch.UntypedStorage]
