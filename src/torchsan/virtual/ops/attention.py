"""`scaled_dot_product_attention`: which of CUDA's backends would run it. The CPU's kernels then do."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as switches

from torchsan.compat.dispatcher import C
from torchsan.probe import bus
from torchsan.probe.code.frames import Owner, caller, outward, owner_of
from torchsan.probe.core import of_probe
from torchsan.probe.cuda import defects
from torchsan.probe.events.faults import NoAttentionBackend, refuse
from torchsan.probe.patches import Patches
from torchsan.probe.tensors.origins import origin_of, set_origin
from torchsan.virtual.machine import memory
from torchsan.virtual.machine.devices import Machine
from torchsan.virtual.operands import OperatorCall
from torchsan.virtual.ops.arithmetic import HALF
from torchsan.virtual.ops.computing import Computing

FUSED = {"flash": "flash", "mem_efficient": "memory-efficient", "cudnn": "cuDNN"}
WIDEST_HEAD = 256
_lock = threading.RLock()
DEFECTS = {
    "mem_efficient": defects.defects_of(defects.EFFICIENT_ATTENTION),
    "cudnn": defects.defects_of(defects.CUDNN_ATTENTION),
}


def as_on_cuda(run: Callable[[OperatorCall], Any], call: OperatorCall) -> Any:
    if not call.args[0].is_cuda:
        return run(call)
    given = call.arguments()
    if bus.is_heard(defects.DefectExposed):
        _look_for_defects(given)
    with _lock:  # Whichever backends the script allows, the CPU must be free to use its own.
        was_enabled = switches.math_sdp_enabled()
        # Autocast has yet to choose the dtype, and will then call again.
        if torch.is_autocast_enabled("cuda"):
            return run(call)
        if not was_enabled:
            _refuse_if_no_backend(given["query"], given["attn_mask"])
        switches.enable_math_sdp(True)
        try:
            with memory.exempt():
                output = run(call)
        finally:
            switches.enable_math_sdp(was_enabled)
    set_origin(output, origin_of(output))  # Now it is counted.
    return output


def _obstacle(backend: str, query: Tensor, mask: Tensor | None) -> str | None:
    """Say why a fused backend cannot take the call. Only the needs that hold for every recent GPU are known."""
    if query.dim() != 4:
        return f"needs 4 dimensions, and the query has {query.dim()}"
    if query.dtype not in HALF and (backend != "mem_efficient" or query.dtype != torch.float32):
        return f"has no kernel for {query.dtype}"
    if backend == "flash" and mask is not None:
        return "takes no `attn_mask`"
    if backend == "flash" and query.size(-1) > WIDEST_HEAD:
        return f"takes heads of at most {WIDEST_HEAD} features"
    return None


def _is_enabled(backend: str) -> bool:
    return backend in of_probe(Machine).model.attention_backends and getattr(switches, f"{backend}_sdp_enabled")()


def _refuse_if_no_backend(query: Tensor, mask: Tensor | None) -> None:
    obstacles = {name: _obstacle(backend, query, mask) for backend, name in FUSED.items() if _is_enabled(backend)}
    if all(obstacles.values()):
        reasons = [f"the {name} backend {obstacle}" for name, obstacle in obstacles.items()]
        refuse(NoAttentionBackend(RuntimeError("No available kernel. Aborting execution."), reasons))


def _can_use(backend: str, params: Any, debug: bool = False) -> bool:
    asker = next(frame for frame in outward(caller()) if frame.f_globals.get("__name__") != switches.__name__)
    if owner_of(asker.f_code.co_filename) is Owner.PLATFORM:
        return False  # torch's own Python would go on to call the CUDA kernel by its name.
    return params.query.is_cuda and _is_enabled(backend) and not _obstacle(backend, params.query, params.attn_mask)


def _look_for_defects(given: dict[str, Any]) -> None:
    """Look for the defects of the backend that would run. All need a mask, which rules out the flash backend."""
    query, key, mask = given["query"], given["key"], given["attn_mask"]
    if mask is None or query.dim() != 4 or query.is_nested or torch.is_autocast_enabled("cuda"):
        return
    takes_call = {
        "mem_efficient": query.dtype in (*HALF, torch.float32),
        "cudnn": query.dtype in HALF and mask.is_floating_point(),
    }
    backends = of_probe(Machine).model.attention_backends
    if (backend := next((each for each in backends if takes_call.get(each) and _is_enabled(each)), None)) is None:
        return
    if mask.dim() >= 2 and mask.size(-2) in (1, query.size(-2)) and mask.size(-1) == key.size(-2):
        bias = mask.detach().expand(*mask.shape[:-2], query.size(-2), -1)
        known = [defect for defect in DEFECTS[backend] if of_probe(Computing).has_values or not defect.reads_values]
        defects.look_for(known, {**given, "attn_bias": bias})


def install(patches: Patches) -> None:
    patches.set(
        C,
        **{f"_can_use_{backend}_attention": functools.partial(_can_use, backend) for backend in FUSED},
        _is_flash_attention_available=lambda: True,
    )
