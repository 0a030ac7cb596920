"""Make a faulty call smaller for as long as it stays faulty."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchsan.diff.capsule.saved import with_saved_values
from torchsan.diff.reference import referee
from torchsan.diff.reference.op_call import OpCall, laid_out_like, tensors_of
from torchsan.diff.reference.referee import WrongElements

SECONDS = 5.0
REPEATS = 20
CLEAR = 30
"""A shrunk call must be wrong by this many times what rounding explains, or by half as much as the original."""


def repeated(fault: WrongElements) -> WrongElements | None:
    """Run the call until its fault shows again. Return None if it depends on more than the op's arguments."""
    deadline = time.monotonic() + SECONDS
    for _ in range(REPEATS):
        with _spared_generator(), contextlib.suppress(RuntimeError):
            outcome = referee.run_afresh(fault.outcome.case.as_it_was(fault.outcome.wide), fault.outcome.number)
            if outcome and (again := referee.fault_in(outcome)):
                return again
        if time.monotonic() > deadline:
            break
    return None


def shrunk(fault: WrongElements) -> WrongElements:
    deadline, first = time.monotonic() + SECONDS, fault
    while True:
        for case in _smaller(fault.outcome.case.as_it_was(fault.outcome.wide)):
            if time.monotonic() > deadline:
                return fault
            if smaller := if_still_faulty(case, first):
                fault = smaller
                break
        else:
            return fault


def if_still_faulty(case: OpCall, original: WrongElements) -> WrongElements | None:
    """The fault in a changed call, if it has one that is about as clear as the original's."""
    least = max(1.0, min(original.ruling.share / 2, CLEAR))
    # Most of the candidates are no valid call, and a faulty kernel may raise anything.
    with _spared_generator(), contextlib.suppress(Exception):
        outcome = referee.run_afresh(with_saved_values(case), original.outcome.number)
        if outcome and (fault := referee.fault_in(outcome)) and fault.ruling.share > least:
            return fault
    return None


@contextlib.contextmanager
def _spared_generator() -> Iterator[None]:
    state = torch.default_generator.get_state()
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _smaller(case: OpCall) -> Iterator[OpCall]:
    """Yield smaller calls. Dimensions of one length most likely belong together, so they are cut at once."""
    if case.op.trusts_shapes:
        return
    tensors = [tensor for value in case.values.values() for tensor in tensors_of(value)]
    # Indices that a forward pass has saved point into the other dimensions.
    has_saved_indices = "backward" in case.op.packet and "indices" in case.values
    lengths = {length for tensor in tensors for length in tensor.shape[: 1 if has_saved_indices else None]}
    for length in sorted(lengths - {0, 1}, reverse=True):
        half = (length + 1) // 2
        for start, count in dict.fromkeys([(0, 1), (length - 1, 1), (0, half), (length - half, half)]):
            yield OpCall(case.op, {name: _cut(value, length, start, count) for name, value in case.values.items()})


def _cut(value: Any, length: int, start: int, count: int) -> Any:
    if isinstance(value, list):  # Of tensors, or the sizes of one.
        return [
            count if type(item) is int and item == length > 3 else _cut(item, length, start, count) for item in value
        ]
    if not isinstance(value, Tensor):
        return value
    part = value[tuple(slice(start, start + count) if size == length else slice(None) for size in value.shape)]
    return laid_out_like(part, value)
