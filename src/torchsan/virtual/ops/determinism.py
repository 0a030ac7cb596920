"""The CUDA kernels that `torch.use_deterministic_algorithms(True)` refuses: those that call `alertNotDeterministic`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.events.faults import Nondeterministic, refuse
from torchsan.probe.values import tensors_among
from torchsan.virtual.operands import OperatorCall

NO_REDUCTION = 0
BILINEAR = ZEROS = 0
MAX_MODE = 2
Arguments = dict[str, Any]
Kernel = str | Callable[[Arguments], str | bool]
"""CUDA's name for a kernel, or a function that gives the name, or False if the call is deterministic."""


def _goes_to_cudnn(tensor: torch.Tensor) -> bool:
    return torch.backends.cudnn.enabled and tensor.dtype in (torch.float16, torch.float32, torch.float64)


def _grid_sampler_2d(given: Arguments) -> str | bool:
    is_plain = (given["interpolation_mode"], given["padding_mode"], given["align_corners"]) == (BILINEAR, ZEROS, True)
    is_cudnns = is_plain and _goes_to_cudnn(given["input"]) and given["input"].size(1) <= 1024
    return not is_cudnns and "grid_sampler_2d_backward_cuda"


def _ctc_loss(given: Arguments) -> str | bool:
    """Name the kernel unless it is cuDNN's, which takes concatenated int32 targets and inputs of full length."""
    log_probs, targets = given["log_probs"], given["targets"]
    is_cudnns = (
        _goes_to_cudnn(log_probs)
        and (log_probs.dtype, targets.dtype, targets.dim(), given["blank"]) == (torch.float32, torch.int32, 1, 0)
        and all(length == len(log_probs) for length in given["input_lengths"])
        and all(length < 256 for length in given["target_lengths"])
    )
    return not is_cudnns and "ctc_loss_backward_gpu"


IN_FORWARD: dict[str, Kernel] = {
    "histc": lambda given: given["self"].is_floating_point() and "_histc_cuda with floating point input",
    "bincount": lambda given: given["weights"] is not None and "_bincount_cuda",
    **dict.fromkeys(["median", "nanmedian"], lambda given: "dim" in given and "median CUDA with indices output"),
    "nll_loss2d_forward": lambda given: given["reduction"] != NO_REDUCTION and "nll_loss2d_forward_out_cuda_template",
    "index_reduce": "index_reduce_cuda",
    "scatter": lambda given: given.get("reduce") == "multiply" and "src" in given and "scatter_reduce_cuda_kernel",
    "scatter_reduce": lambda given: given["reduce"] == "prod" and "scatter_reduce_cuda_prod_",
    "put": "put_",
    "max_unpool2d": "max_unpooling2d_forward_out",
    "max_unpool3d": "max_unpooling3d_forward_out",
}
REFUSED_BY_CPU_TOO = ("put", "max_unpool2d", "max_unpool3d")
IN_BACKWARD: dict[str, Kernel] = {
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d": "avg_pool3d_backward_cuda",
    "max_pool3d_with_indices": "max_pool3d_with_indices_backward_cuda",
    "fractional_max_pool2d": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d": "fractional_max_pool3d_backward_cuda",
    "reflection_pad1d": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d": "reflection_pad3d_backward_out_cuda",
    "upsample_linear1d": "upsample_linear1d_backward_out_cuda",
    "upsample_bicubic2d": "upsample_bicubic2d_backward_out_cuda",
    "_upsample_bilinear2d_aa": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa": "upsample_bicubic2d_aa_backward_out_cuda",
    "grid_sampler_2d": _grid_sampler_2d,
    "grid_sampler_3d": "grid_sampler_3d_backward_cuda",
    "_embedding_bag": lambda given: given["mode"] == MAX_MODE and "embedding_bag_backward_cuda_max",
    "ctc_loss": _ctc_loss,
}
"""The backward kernels, by the operator of the forward pass."""


def check_forward(call: OperatorCall) -> None:
    if torch.are_deterministic_algorithms_enabled():
        packet = call.operator.packet.rstrip("_")
        if kernel := _chosen(IN_FORWARD[packet], call):
            _alert(kernel, packet, (), can_go_on=packet not in REFUSED_BY_CPU_TOO)


def check_backward_later(call: OperatorCall, result: Any) -> Any:
    """Have the backward pass of a call refused if it is not deterministic. Return the result unchanged."""
    if torch.are_deterministic_algorithms_enabled() and call.args[0].is_cuda:
        node, packet = tensors_among((result,))[0].grad_fn, call.operator.packet
        if node is not None and (kernel := _chosen(IN_BACKWARD[packet], call)):
            node.register_prehook(functools.partial(_before_backward, kernel, packet, user_stack()))
    return result


def _before_backward(kernel: str, operation: str, forward: Stack, gradients: Any) -> None:
    if torch.are_deterministic_algorithms_enabled():  # Scripts switch it off around `backward`.
        _alert(kernel, operation, forward)


def _chosen(kernel: Kernel, call: OperatorCall) -> str:
    return kernel if isinstance(kernel, str) else str(kernel(call.arguments()) or "")


def _alert(kernel: str, operation: str, forward: Stack, *, can_go_on: bool = True) -> None:
    start = f"{kernel} does not have a deterministic implementation, but you set 'torch.use_deterministic_algorithms("
    if torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn(f"{start}True, warn_only=True)'.", stacklevel=1)
        return
    advice = (
        "You can turn off determinism just for this operation, or you can use the 'warn_only=True' option, if that's "
        "acceptable for your application."
    )
    refuse(Nondeterministic(RuntimeError(f"{start}True)'. {advice}"), operation, forward, can_go_on=can_go_on))
