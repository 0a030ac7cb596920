"""`scaled_dot_product_attention`: which of CUDA's backends would run it. The CPU's kernels then do."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda as switches

from torchsan.probe import defects
from torchsan.virtual.arithmetic import HALF
from torchsan.virtual.operands import Call

_lock = threading.RLock()
_known_defects = {name: defects.defects_of(name) for name in (defects.EFFICIENT_ATTENTION, defects.CUDNN_ATTENTION)}


def as_on_cuda(run: Callable[[Call], Any], call: Call) -> Any:
    if not call.args[0].is_cuda:
        return run(call)
    _look_for_defects(call.arguments())
    with _lock:  # Whichever backends the script allows, the CPU must be free to use its own.
        was_enabled = switches.math_sdp_enabled()
        switches.enable_math_sdp(True)
        try:
            return run(call)
        finally:
            switches.enable_math_sdp(was_enabled)


def _look_for_defects(given: dict[str, Any]) -> None:
    """All need a mask, which rules out the flash backend."""
    query, key, mask = given["query"], given["key"], given["attn_mask"]
    if mask is None or query.dim() != 4 or query.is_nested or torch.is_autocast_enabled("cuda"):
        return
    if switches.mem_efficient_sdp_enabled() and query.dtype in (*HALF, torch.float32):
        backend = defects.EFFICIENT_ATTENTION
    elif switches.cudnn_sdp_enabled() and query.dtype in HALF and mask.is_floating_point():
        backend = defects.CUDNN_ATTENTION
    else:
        return
    if mask.dim() >= 2 and mask.size(-2) in (1, query.size(-2)) and mask.size(-1) == key.size(-2):
        bias = mask.detach().expand(*mask.shape[:-2], query.size(-2), -1)
        defects.look_for(_known_defects[backend], {**given, "attn_bias": bias})
