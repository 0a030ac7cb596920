"""For each c10d operator: its name in the user's terms, and what the ranks must agree on."""

from typing import Any

import torch

from torchsan.compat.reductions import name_of_reduction
from torchsan.probe.values import tensors_among

# The arguments whose sizes must be equal on all ranks. With all_to_all, none need be.
OPERATORS: dict[str, tuple[str, tuple[str, ...]]] = {
    "allreduce_": ("all_reduce", ("tensors",)),
    "allreduce_coalesced_": ("all_reduce_coalesced", ("tensors",)),
    "broadcast_": ("broadcast", ("tensors",)),
    "reduce_": ("reduce", ("tensors",)),
    "allgather_": ("all_gather", ("output_tensors",)),
    "_allgather_base_": ("all_gather_into_tensor", ("input_tensor",)),
    "allgather_coalesced_": ("all_gather_coalesced", ("input_list",)),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", ("inputs",)),
    "gather_": ("gather", ("input_tensors",)),
    "scatter_": ("scatter", ("output_tensors",)),
    "reduce_scatter_": ("reduce_scatter", ("input_tensors",)),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", ("output_tensor",)),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", ("outputs",)),
    "alltoall_": ("all_to_all", ()),
    "alltoall_base_": ("all_to_all_single", ()),
    "barrier": ("barrier", ()),
    "monitored_barrier_": ("monitored_barrier", ()),
    "send": ("send", ("tensors",)),
    "recv_": ("recv", ("tensors",)),
    "recv_any_source_": ("recv_any", ("tensors",)),
}


def terms_of(packet: str, arguments: dict[str, Any]) -> str:
    """Describe what the ranks must agree on in a call, as in "float32[4, 8], SUM, root 0"."""
    name, sized = OPERATORS[packet]
    described = list(map(_describe, tensors_among(map(arguments.get, sized))))
    parts = described[:1] if len(set(described)) == 1 else described
    if name.startswith("all_to_all"):
        parts = [_dtype(tensors_among(arguments.values())[0])]
    if "reduce_op" in arguments:
        parts.append(name_of_reduction(arguments["reduce_op"]))
    if "root_rank" in arguments:
        parts.append(f"root {arguments['root_rank']}")
    return ", ".join(parts)


def _describe(tensor: torch.Tensor) -> str:
    return f"{_dtype(tensor)}{list(tensor.shape)}"


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
