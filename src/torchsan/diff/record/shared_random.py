"""Give every setting the same random numbers: each is drawn by the CPU's generator in float32, and then converted."""

import multiprocessing
import os
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchsan.compat.interception import Unobserved, is_on_real_gpu
from torchsan.diff.record.op_hooks import seen_through
from torchsan.diff.reference.op_call import OpCall, map_tensors, on_cpu, tensors_of
from torchsan.probe.patches import Patches

DROPOUT_POSITION = 4


class SharedRandom:
    def __init__(self, patches: Patches) -> None:
        self._stand_ins: dict[int, torch.Generator] = {}
        # Ranks that are not seeded differ from each other, and a script may count on that.
        name = f"torchsan {os.environ.get('RANK', '')} {multiprocessing.current_process().name}"
        self._seed = zlib.crc32(name.encode())
        torch.default_generator.manual_seed(self._seed)
        if torch.version.cuda:
            patches.unguarded().wrap(F, "scaled_dot_product_attention", _attend_with_visible_dropout)

    def generator_of(self, case: OpCall) -> torch.Generator:
        given: torch.Generator | None = case.values.get("generator")
        if given is None:
            return torch.default_generator
        if not any(map(is_on_real_gpu, tensors_of(list(case.values.values())))):
            return given
        seed = given.initial_seed()
        if given.get_offset() == 0 or seed not in self._stand_ins:  # It has been seeded anew.
            self._stand_ins[seed] = torch.default_generator.clone_state().manual_seed(seed)
            given.set_offset(4)
        return self._stand_ins[seed]

    def is_unseeded(self, generator: torch.Generator) -> bool:
        return generator.initial_seed() == self._seed


def is_standard(case: OpCall) -> bool:
    """Whether the call already draws as every side should."""
    tensors = [tensor for value in case.values.values() for tensor in tensors_of(value)]
    return all(
        _standard_dtype(tensor) is tensor.dtype and tensor.is_contiguous() and not is_on_real_gpu(tensor)
        for tensor in tensors
    )


def draws_unseen(case: OpCall) -> bool:
    """Whether a fused kernel, such as cuDNN's for recurrent layers, draws a dropout mask inside."""
    values = case.values
    return bool(values.get("dropout_p") or values.get("dropout")) and bool(values.get("train", True))


def standardised(case: OpCall, generator: torch.Generator) -> OpCall:
    standard = case.mapped(lambda tensor: on_cpu(tensor).to(_standard_dtype(tensor)).contiguous())
    return OpCall(case.op, standard.values | {"generator": generator}) if "generator" in case.op.names else standard


def converted(case: OpCall, standard: OpCall, returned: Any) -> Any:
    """Hand what the standard call drew to the caller of the real one."""
    first = next(tensor for value in case.values.values() for tensor in tensors_of(value))
    targets = {}
    for name in case.op.written:
        for target, drawn in zip(tensors_of(case.values[name]), tensors_of(standard.values[name]), strict=True):
            with Unobserved():
                targets[id(drawn)] = target if target.shape == drawn.shape else target.resize_(drawn.shape)
                target.copy_(drawn)

    def convert(drawn: Tensor) -> Tensor:
        if id(drawn) in targets:
            return targets[id(drawn)]
        dtype = first.dtype if drawn.dtype is _standard_dtype(first) else drawn.dtype
        result: Tensor = seen_through("aten::new_empty", lambda: first.new_empty(drawn.shape, dtype=dtype))
        with Unobserved():
            return result.copy_(drawn)

    return tuple(map_tensors(convert, returned)) if isinstance(returned, tuple) else map_tensors(convert, returned)


def _standard_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else torch.complex64 if tensor.is_complex() else tensor.dtype


def _attend_with_visible_dropout(original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Take the unfused path for dropout, as the CPU does. CUDA's fused kernels draw masks unseen."""
    if not (args[DROPOUT_POSITION] if len(args) > DROPOUT_POSITION else kwargs.get("dropout_p")):
        return original(*args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):
        return original(*args, **kwargs)
