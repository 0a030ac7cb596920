"""Short digests of tensors."""

import zlib
from collections.abc import Sequence

import torch

from torchsan.compat import dispatcher
from torchsan.compat.internals import TensorBase

AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprints(tensors: Sequence[torch.Tensor | None], *, is_ordered: bool = False) -> list[str]:
    """Sums of the bits as integers: exact, so the order of summation and the number of threads do not matter."""
    with torch.no_grad(), dispatcher.excluded(dispatcher.INNER):
        sums = [_sum_of_bits(tensor, is_ordered) for tensor in tensors]
        known = [total for total in sums if total is not None]
        # One transfer for all, as each makes a real GPU wait.
        values = iter(_read(known))
    return ["" if total is None else f"{zlib.crc32(str(next(values)).encode()):08x}" for total in sums]


def _sum_of_bits(tensor: torch.Tensor | None, is_ordered: bool) -> torch.Tensor | None:
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex() or tensor.is_meta:
        return None
    bits = tensor.detach().view(AS_INTEGERS[tensor.element_size()])
    if is_ordered:
        bits = bits.flatten() * torch.arange(1, bits.numel() + 1, device=TensorBase.device.__get__(bits))
    return bits.sum()


def _read(totals: list[torch.Tensor]) -> list[int]:
    if len({TensorBase.device.__get__(total) for total in totals}) == 1:
        return torch.stack(totals).tolist()
    return [int(total) for total in totals]
