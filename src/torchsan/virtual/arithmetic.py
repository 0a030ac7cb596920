"""Where a GPU computes differently: half precision accumulates in fp32, and integer matrices do not multiply."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat.dispatcher import Operator
from torchsan.compat.internals import no_torch_function
from torchsan.probe.faults import MissingKernel, refuse
from torchsan.probe.origins import Origin
from torchsan.virtual.operands import Call, map_tensors

HALF = (torch.float16, torch.bfloat16)
INTEGER_NAMES = {torch.int64: "Long", torch.int32: "Int", torch.int16: "Short", torch.int8: "Char", torch.uint8: "Byte"}
PRODUCT_KERNELS = {
    **dict.fromkeys(["mm", "addmm", "addbmm"], "addmm_cuda"),
    **dict.fromkeys(["bmm", "baddbmm"], "baddbmm_cuda"),
    **dict.fromkeys(["mv", "addmv"], "addmv_impl_cuda"),
    **dict.fromkeys(["dot", "vdot"], "dot"),
}
CONVOLUTIONS = ["convolution", "_convolution", "convolution_backward", "conv_tbc"]
NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")


def lacks_half_on_cpu(operator: Operator, error: Exception) -> bool:
    """CUDA has nearly all its kernels in half precision, but for linear algebra."""
    return bool(NO_HALF_KERNEL.search(str(error))) and "linalg" not in operator.packet


def batch_norm(call: Call, origin: Origin) -> Any:
    """CUDA takes half-precision weights beside fp32 statistics, and the CPU wants one dtype for both."""
    if origin.device < 0 or not any(tensor.dtype == torch.float32 for tensor in call.tensors()):
        return call.run()
    return call.with_tensors(lambda t: t.float() if t.dtype in HALF and t.dim() == 1 else t).run()


def in_fp32(call: Call, origin: Origin) -> Any:
    """Compute in fp32 and round once. The CPU's own half kernels round more often, and are many times slower."""
    with no_torch_function():
        dtypes = {tensor.dtype for tensor in call.tensors() if tensor.is_floating_point()}
        if origin.device < 0 or len(dtypes) != 1 or (half := dtypes.pop()) not in HALF:
            return call.run()  # Mixed dtypes are the CPU kernel's to refuse.
        narrow_of: dict[int, Tensor] = {}

        def widen(tensor: Tensor) -> Tensor:
            wide = tensor.float() if tensor.dtype == half else tensor
            narrow_of[id(wide)] = tensor
            return wide

        def narrow(result: Tensor) -> Tensor:
            if (written := narrow_of.get(id(result))) is not None:
                return (written if written.shape == result.shape else written.resize_(result.shape)).copy_(result)
            return result.to(half) if result.dtype == torch.float32 else result

        widened = call.with_tensors(widen)
        return map_tensors(narrow, widened.run())


def product(call: Call, origin: Origin) -> Any:
    first = call.args[0]
    if origin.place >= 0 and first.dtype in INTEGER_NAMES and all(map(_is_dense, call.args[:2])):
        packet = call.operator.packet.rstrip("_")
        message = f"\"{PRODUCT_KERNELS[packet]}\" not implemented for '{INTEGER_NAMES[first.dtype]}'"
        refuse(MissingKernel(NotImplementedError(message), packet, first.dtype))
    return in_fp32(call, origin) if first.dtype in HALF else call.run()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0


RUNNERS: dict[str, Callable[[Call, Origin], Any]] = {
    **dict.fromkeys(PRODUCT_KERNELS, product),
    **dict.fromkeys(CONVOLUTIONS, in_fp32),
    **dict.fromkeys(["native_batch_norm", "native_batch_norm_backward"], batch_norm),
}
