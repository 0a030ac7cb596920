"""CUDA's fused operators. They keep less for the backward pass than the CPU's parts do, and so decide the peak."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as switches

from torchsan.compat import dispatcher, hollow
from torchsan.compat.dispatcher import KeySet, Operator, Registrations
from torchsan.compat.internals import is_transformed, no_torch_function
from torchsan.probe import core
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import origin_of, stamp
from torchsan.virtual.machine.devices import HOST, Machine
from torchsan.virtual.machine.generators import borrowed_from_host, next_draw
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops import footprints, layouts
from torchsan.virtual.ops.arithmetic import HALF
from torchsan.virtual.ops.computing import is_routine
from torchsan.virtual.unsupported import needs_real_gpu

SEED_AT = {"flash": 6, "efficient": 2}
"""Which of each backend's results holds the seed of its dropout."""
SDPA = Operator("aten::scaled_dot_product_attention")
_lock = threading.RLock()


class _Thread(threading.local):
    is_attending = needs_backward = False


_thread = _Thread()


def can_fuse(tensor: Tensor) -> bool:
    """Return False where the CPU's own operators must run: `diff` pairs them with those of a CPU run."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not is_transformed(tensor)
    return is_dense and tensor.is_cuda and tensor.numel() > 0 and not core.current.options.recording


def dropout(call: OperatorCall) -> Any:
    """Keep a mask of bytes, where the CPU keeps one of floats."""
    values, share, is_training = call.args
    if is_training and 0 < share < 1 and values.is_floating_point() and can_fuse(values):
        with no_torch_function():
            is_plain = type(values) is Tensor and values.dtype is torch.float32 and not hollow.saved_tensor_hooks(True)
            if is_plain and is_routine() and not torch.jit.is_tracing():
                return _quick_dropout(values, share)
            return hollow.stock.native_dropout(values, share, True)[0]
    return call.run()


def _quick_dropout(values: Tensor, share: float) -> Tensor:
    """Compute the same bits as `native_dropout`, without our kernels. On the CPU a mask of floats is quicker."""
    origin = origin_of(values).derived
    with dispatcher.excluded(dispatcher.INNER):
        mask = hollow.stock.empty_like(values).bernoulli_(1 - share, generator=next_draw(origin.device))
        result: Tensor = values * mask.mul_(1 / (1 - share))
    for tensor in mask, result:
        stamp(tensor.untyped_storage(), origin)
    return result


def rms_norm(call: OperatorCall) -> Any:
    """Count it as CUDA's one kernel, which keeps its input and one float for each row."""
    given = call.arguments()
    values, weight = given["input"], given["weight"]
    if not can_fuse(values) or (weight is not None and weight.dtype != values.dtype):
        return call.run()
    own = footprints.local(values)
    rows = math.prod(own.shape[: -len(given["normalized_shape"])])
    return footprints.run_with(footprints.Footprint([4 * rows], in_backward=[own.nbytes]), OperatorCall.run, call)


def attention(backend: str, given: dict[str, Any]) -> Any:
    """Call the operator of an attention backend, as `scaled_dot_product_attention` does on CUDA."""
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    options, scale = (given["dropout_p"], given["is_causal"]), given["scale"]
    _thread.is_attending, core.of_probe(Machine).plain_passes = True, 0
    _thread.needs_backward = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (query, key, value, mask)
    )
    try:
        with no_torch_function():
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, query.new_zeros(()), -torch.inf)
            if backend == "math":
                more = {"scale": scale, "enable_gqa": given["enable_gqa"]}
                return hollow.math_attention(query, key, value, mask, *options, **more)[0]
            if backend == "flash":
                return hollow.flash_attention(query, key, value, *options, scale=scale)[0]
            bias = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
            return hollow.efficient_attention(query, key, value, bias, _thread.needs_backward, *options, scale=scale)[0]
    finally:
        _thread.is_attending = False


@contextlib.contextmanager
def any_cpu_backend() -> Iterator[None]:
    """Leave the CPU free to use its own kernels, whichever backends the script allows."""
    with _lock:
        was_enabled = switches.math_sdp_enabled()
        switches.enable_math_sdp(True)
        try:
            yield
        finally:
            switches.enable_math_sdp(was_enabled)


def is_math_enabled() -> bool:
    with _lock:
        return bool(switches.math_sdp_enabled())


def _attend(inputs: list[Any], given: dict[str, Any], seed: int) -> Any:
    """Compute attention with the CPU's kernels. Half precision is widened, as CUDA keeps its intermediates in fp32."""
    query, key, value, bias = (each.float() if each is not None and each.dtype in HALF else each for each in inputs)
    options = {"scale": given["scale"], "enable_gqa": query.size(1) != key.size(1)}
    draws = borrowed_from_host(seed) if given["dropout_p"] else contextlib.nullcontext()
    with any_cpu_backend(), dispatcher.excluded(dispatcher.OUTER), dispatcher.excluded(dispatcher.AUTOCAST_CUDA), draws:
        return SDPA(query, key, value, bias, given["dropout_p"], given["is_causal"], **options)


def _forward(operator: Operator, seed_at: int, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    if not _thread.is_attending:  # Another caller would read the other results, which hold nothing.
        needs_real_gpu(f"`{operator.name}` has no CPU kernel for virtual GPUs to run")
    call = OperatorCall(operator, keys, args, kwargs)
    with no_torch_function():
        if isinstance(plan := layouts.plan_of(call), Exception):
            raise RuntimeError(str(plan))
        empty = functools.partial(hollow.stock.empty_strided, device=HOST)
        results = layouts.fill(plan.results, lambda each: empty(each.shape, each.strides, dtype=each.dtype))
        given = call.arguments()
        seed = int(results[seed_at].view(torch.int64).fill_(torch.default_generator.initial_seed() >> 1).max())
        inputs = [*args[:3], bias := given.get("attn_bias")]
        if _thread.needs_backward and not (bias is not None and bias.requires_grad):
            facts = facts_of(results[0].untyped_storage())
            facts.attention = _with_graph([*args[:3]], bias, given, seed)
            results[0].copy_(facts.attention[1].detach())
        else:
            results[0].copy_(_attend(inputs, given, seed))
        results[1].zero_()
    return results


def _with_graph(
    inputs: list[Tensor], bias: Tensor | None, given: dict[str, Any], seed: int
) -> tuple[list[Tensor], Tensor]:
    """Compute attention from copies, which have no origin, and out of sight of the script's hooks on saved tensors."""
    with hollow.above_autograd(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        leaves = [each.detach().clone().requires_grad_() for each in inputs]
        return leaves, _attend([*leaves, bias if bias is None else bias.detach()][:4], given, seed)


def _backward(operator: Operator, keys: KeySet, /, *args: Any, **kwargs: Any) -> Any:
    """Go through the graph that the forward pass has kept, or else compute the attention again."""
    call = OperatorCall(operator, keys, args, kwargs)
    with no_torch_function():
        given = call.arguments()
        seed, bias = int(given["philox_seed"].view(torch.int64).max()), given.get("attn_bias")
        inputs: list[Any] = [*args[1:4], *[bias] * (bias is not None and given["grad_input_mask"][3])]
        facts = facts_of(given["out"].untyped_storage())
        (leaves, output), facts.attention = facts.attention or _with_graph(inputs, bias, given, seed), None
        with hollow.above_autograd():
            gradients = torch.autograd.grad(output, leaves, args[0].detach().to(output.dtype, copy=True))
        results = [gradient.to(each.dtype) for gradient, each in zip(gradients, inputs, strict=True)]
    return (*results, None)[: 4 if "attn_bias" in given else 3]


def install(patches: Patches, registrations: Registrations) -> None:
    for backend, seed_at in SEED_AT.items():
        name = f"aten::_scaled_dot_product_{backend}_attention"
        registrations.add(name, dispatcher.CPU, functools.partial(_forward, Operator(name), seed_at))
        name += "_backward"
        registrations.add(name, dispatcher.CPU, functools.partial(_backward, Operator(name)))
