"""Give a changed call of a fused backward op what its forward op would have saved for it.

The float64 twin works that out again from the inputs, so stale values would make any kernel look wrong.
"""

import contextlib
from collections.abc import Iterator

import torch

from torchsan.diff.reference.op_call import OpCall
from torchsan.diff.reference.ops import Op

SAVED: dict[str, tuple[str | None, ...]] = {
    "mkldnn_rnn_layer_backward": ("output", "hy_", "cy_", "workspace"),
    "cudnn_batch_norm_backward": (None, "save_mean", "save_var", "reserveSpace"),
    **{
        f"_scaled_dot_product_{kernel}_attention_backward": ("out", "logsumexp", *rest, "philox_seed", "philox_offset")
        for kernel, rest in (
            ("flash", ("cum_seq_q", "cum_seq_k", "max_q", "max_k")),
            ("cudnn", ("cum_seq_q", "cum_seq_k", "max_q", "max_k")),
            ("efficient", ()),
        )
    },
}
"""The argument that each result of the forward op becomes."""
RENAMED = {"cx_": "cx_tmp", "bias": "weight", **{f"weight{number}": f"weight{number + 1}" for number in range(4)}}
"""The backward op's argument for one of the forward op's. No gradient depends on a bias, so any will do."""
FIXED = {"training": True, "exponential_average_factor": 0.0, "compute_log_sumexp": True}


def with_saved_values(case: OpCall) -> OpCall:
    if (saved := SAVED.get(case.op.packet)) is None:
        return case
    forward = Op(case.op.name.removesuffix("_backward"))
    given = case.values | FIXED
    values = {name: given[key] for name in forward.names if (key := RENAMED.get(name, name)) in given}
    with torch.enable_grad(), _cleared_memory():  # Without gradients, it saves nothing.
        results = forward.run(OpCall(forward, values).with_fresh_targets().values)
    return OpCall(case.op, case.values | {name: result for name, result in zip(saved, results, strict=False) if name})


@contextlib.contextmanager
def _cleared_memory() -> Iterator[None]:
    """Have torch fill new tensors, since what a kernel leaves unwritten might hold the user's data."""
    was_on, only_warns = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warns)
