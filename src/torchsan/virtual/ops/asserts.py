"""Values that CUDA checks inside a kernel, with an assert that names none of them.

The CPU raises for the same values, so they are looked for only once it has.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan.probe.events.faults import DEVICE_ASSERT, DeviceAssert, refuse
from torchsan.probe.tensors.facts import facts_of
from torchsan.probe.tensors.origins import storage_of
from torchsan.virtual.operands import OperatorCall

ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)
ABOUT_A_VALUE = re.compile(
    r"(?<!Dimension )out of (DATA )?(bounds|range)|invalid max index|Index \d+ of input takes value|Expected idx"
    r"|Class values|between 0 and 1|probability tensor|invalid multinomial|p_in >= 0|Poisson rate|can not be negative"
)


class Demand(NamedTuple):
    """What a kernel asserts of every element of one operand."""

    role: str
    tensor: Tensor
    least: float
    most: float
    ignored: int | None = None

    def violations(self) -> Tensor:
        is_valid = (self.tensor >= self.least) & (self.tensor <= self.most) & self.tensor.isfinite()
        return ~is_valid if self.ignored is None else ~is_valid & (self.tensor != self.ignored)


Arguments = dict[str, Any]
Demands = Callable[[Arguments], Iterator[Demand]]


def _index(tensor: Tensor, size: int, *, wraps: bool = False) -> Demand:
    return Demand("index", tensor.long() if tensor.dtype == torch.uint8 else tensor, -size if wraps else 0, size - 1)


def _rows(given: Arguments) -> Iterator[Demand]:
    yield _index(given["indices"], len(given["weight"]))


def _along_dim(given: Arguments, *, wraps: bool = False) -> Iterator[Demand]:
    yield _index(given["index"], given["self"].size(given["dim"]) if given["self"].dim() else 1, wraps=wraps)


def _flat(given: Arguments) -> Iterator[Demand]:
    yield _index(given["index"], given["self"].numel(), wraps=True)


def _subscripts(given: Arguments) -> Iterator[Demand]:
    dim = 0
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _index(index, given["self"].size(dim), wraps=True)
        dim += index.dim() if is_mask else 1


def _unpooled(given: Arguments) -> Iterator[Demand]:
    yield _index(given["indices"], math.prod(given["output_size"]))


def _labels(given: Arguments, *, ignored: int | None = None) -> Iterator[Demand]:
    scores, labels = given["self"], given["target"]
    classes = scores.size(min(1, scores.dim() - 1)) if scores.dim() else 1
    yield Demand("label", labels.long(), 0, classes - 1, given.get("ignore_index", ignored))


def _one_hot(given: Arguments) -> Iterator[Demand]:
    yield Demand("label", given["self"], 0, math.inf if given["num_classes"] < 0 else given["num_classes"] - 1)


def _probabilities(given: Arguments) -> Iterator[Demand]:
    yield Demand("probability", given["p"] if isinstance(given.get("p"), Tensor) else given["self"], 0, 1)
    if "target" in given:
        yield Demand("target", given["target"], 0, 1)


def _weights(given: Arguments) -> Iterator[Demand]:
    yield Demand("weight", given["self"], 0, math.inf)
    yield Demand("sum of weights", given["self"].double().sum(-1), math.ulp(0), math.inf)


DEMANDS: dict[str, Demands] = {
    **dict.fromkeys(["embedding", "_embedding_bag", "_embedding_bag_forward_only"], _rows),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce"], _along_dim),
    **dict.fromkeys(["gather", "scatter", "scatter_add", "scatter_reduce"], _along_dim),
    **dict.fromkeys(["take", "put"], _flat),
    **dict.fromkeys(["index", "_unsafe_index", "index_put", "_index_put_impl"], _subscripts),
    **dict.fromkeys(["max_unpool2d", "max_unpool3d"], _unpooled),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"], _labels),
    **dict.fromkeys(["binary_cross_entropy", "bernoulli"], _probabilities),
    "index_fill": lambda given: _along_dim(given, wraps=True),
    "multilabel_margin_loss_forward": lambda given: _labels(given, ignored=-1),
    "one_hot": _one_hot,
    "multinomial": _weights,
    "poisson": lambda given: iter([Demand("rate", given["self"], 0, math.inf)]),
    "repeat_interleave": lambda given: iter([Demand("count", given["repeats"], 0, math.inf)]),
}


def refuse_if_asserted(call: OperatorCall, error: Exception) -> bool:
    """Raise CUDA's assert for a call that the CPU has rejected. Return True if the run goes on, mended."""
    return bool(ABOUT_A_VALUE.search(str(error))) and refuse_violations(call)


def refuse_violations(call: OperatorCall) -> bool:
    demands, is_mended = DEMANDS.get(call.operator.packet.rstrip("_")), False
    for demand in demands(call.arguments()) if demands else ():
        if facts_of(storage_of(demand.tensor)).is_made_up or not (violations := demand.violations()).any():
            continue
        position = tuple(violations.nonzero()[0].tolist())
        assertion = torch.AcceleratorError(f"{DEVICE_ASSERT}\n{ADVICE}")
        assertion.__suppress_context__ = True
        is_operand = any(demand.tensor is tensor for tensor in call.tensors())
        details = demand.role, demand.tensor, position, int(violations.sum()), demand.least, demand.most
        refuse(DeviceAssert(assertion, call.operator.packet, *details, can_go_on=is_operand))
        _mend(demand)
        is_mended = True
    return is_mended


def _mend(demand: Demand) -> None:
    """Replace the invalid elements, in place: autograd has kept this very tensor for the backward pass."""
    tensor = demand.tensor.data
    once_each = tensor.as_strided(
        [n if step else 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True)], tensor.stride()
    )
    once_each[demand._replace(tensor=once_each).violations()] = 0.5 if tensor.is_floating_point() else 0


def one_hot(call: OperatorCall) -> Any:
    """Turn a bad label into CUDA's assert. The CPU's `one_hot` raises before it calls any operator."""
    try:
        return call.run()
    except RuntimeError as error:
        if not call.args[0].is_cuda or not refuse_if_asserted(call, error):
            raise
    return call.run()
