"""Replace the values of a faulty call by made-up ones for as long as it stays faulty, as capsules get sent on."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsan.diff.capsule.saved import SAVED, with_saved_values
from torchsan.diff.capsule.shrinking import SECONDS, if_still_faulty, shrunk
from torchsan.diff.reference import referee
from torchsan.diff.reference.op_call import OpCall, laid_out_like, widened
from torchsan.diff.reference.referee import WrongElements

TRIES = 30
TRIES_FOR_ONE = 6
MOST_PIECES = 300
CONSTANTS = (0, 1, -1, 2, 0.5, math.inf, -math.inf)
"""Numbers that say nothing about anyone's data, and for which kernels have paths of their own."""

Slot = tuple[str, int | None]
"""An argument's name, and the position in it if it is a list."""


class Packed(NamedTuple):
    fault: WrongElements
    own_values: list[str]
    """The arguments in which some of the user's values remain."""


def packed(fault: WrongElements, *, is_repeatable: bool) -> Packed:
    """A small call with the same fault, and with as few of the user's values as will do."""
    small = shrunk(fault) if is_repeatable else fault
    case, maker = _call_of(small), ValueMaker()
    if not is_repeatable:
        return _for_race(fault, maker)
    if found := _replaced(small, _slots(case), maker, TRIES):
        return Packed(found, [])
    # More elements are more chances to hit the values that the kernel gets wrong.
    if small is not fault and (found := _replaced(fault, _slots(_call_of(fault)), maker, TRIES)):
        return Packed(shrunk(found), [])
    kept = []
    for slot in _slots(case):
        if found := _replaced(small, [slot], maker, TRIES_FOR_ONE):
            small = found
        else:
            small = _replaced_in_pieces(small, slot, maker)
            kept.append(slot)
    return Packed(small, _names(kept))


def _for_race(fault: WrongElements, maker: "ValueMaker") -> Packed:
    """Pack a fault that does not repeat. The user's values did not repeat it either, so any valid ones will do."""
    case = _call_of(fault)
    for candidate in maker.calls(case, _slots(case), TRIES):
        with contextlib.suppress(Exception):
            if outcome := referee.run_afresh(with_saved_values(candidate), fault.outcome.number):
                return Packed(WrongElements(outcome, referee.full_check(outcome)), [])
    return Packed(fault, _names(_slots(case)))


def _replaced(fault: WrongElements, slots: list[Slot], maker: "ValueMaker", tries: int) -> WrongElements | None:
    found = (if_still_faulty(candidate, fault) for candidate in maker.calls(_call_of(fault), slots, tries))
    return next(filter(None, found), None)


def _replaced_in_pieces(fault: WrongElements, slot: Slot, maker: "ValueMaker") -> WrongElements:
    """Halve the tensor again and again, to keep only the elements that the fault needs."""
    own = _get(_call_of(fault), slot)
    if not isinstance(own, Tensor):
        return fault
    others, deadline = maker.tensor(own, is_to_scale=False).reshape(-1), time.monotonic() + SECONDS
    pieces = deque([(0, own.numel())])
    for _ in range(MOST_PIECES):
        if not pieces or time.monotonic() > deadline:
            break
        (start, end), case = pieces.popleft(), _call_of(fault)
        values = _get(case, slot).clone(memory_format=torch.contiguous_format)
        values.view(-1)[start:end] = others[start:end]
        if found := if_still_faulty(_with(case, slot, laid_out_like(values, own)), fault):
            fault = found
        elif end - start > 1:
            pieces += (start, (start + end) // 2), ((start + end) // 2, end)
    return fault


class ValueMaker:
    """Draws values of the user's kind. It takes from theirs only the signs and the order of magnitude."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0x70C5A)

    def calls(self, case: OpCall, slots: list[Slot], tries: int) -> Iterator[OpCall]:
        deadline = time.monotonic() + SECONDS
        for attempt in range(tries):
            candidate = case
            for slot in slots:
                own = _get(case, slot)
                other = self.tensor(own, is_to_scale=attempt > 1) if isinstance(own, Tensor) else self._number(own)
                candidate = _with(candidate, slot, other)
            yield candidate
            if attempt > 1 and time.monotonic() > deadline:
                return

    def tensor(self, own: Tensor, *, is_to_scale: bool) -> Tensor:
        wide = widened(own)
        if wide.is_complex():
            values = torch.complex(*(self._reals(part, is_to_scale) for part in (wide.real, wide.imag)))
        elif wide.is_floating_point():
            values = self._reals(wide, is_to_scale)
        elif wide.dtype is torch.bool:
            values = self._fractions(wide) < 0.5
        else:
            values = self._integers(wide.long(), is_to_scale)
        return laid_out_like(values, own)

    def _number(self, own: float) -> float:
        other = self._reals(torch.tensor(float(own), dtype=torch.float64), True).item()
        return type(own)(other)

    def _reals(self, own: Tensor, is_to_scale: bool) -> Tensor:
        sizes = own[own.isfinite() & (own != 0)].abs()
        values = self._fractions(own) * 0.9 + 0.05
        if is_to_scale and sizes.numel():
            low, high = math.floor(math.log10(sizes.min())), math.floor(math.log10(sizes.max())) + 1
            values = 10 ** (low + (high - low) * self._fractions(own))
        if (own < 0).any():
            values = values.where(self._fractions(own) < 0.5 * bool((own > 0).any()), -values)
        if ((own == 0) | (own == 1)).all():  # Flags, which a kernel may take for granted.
            return (self._fractions(own) < 0.5).double()
        for special in (0.0, math.inf, -math.inf, math.nan) if is_to_scale else ():
            if (own.isnan() if math.isnan(special) else own == special).any():
                values = values.masked_fill(self._fractions(own) < 0.2, special)
        return values

    def _integers(self, own: Tensor, is_to_scale: bool) -> Tensor:
        """Draw integers between zero and the user's extremes, as not every kernel checks its indices."""
        low, high = min(int(own.min()), 0), max(int(own.max()), 0)
        top = 2 ** (high.bit_length() - 1) if high > 1 else high + 1  # So that the largest does not show.
        values = (self._fractions(own) * (high + 1 if is_to_scale and high > 1 else top)).long().clamp(max=high)
        if low < 0 and is_to_scale:  # Padding is -1 or -100, and other numbers need only keep their sign.
            below = torch.full_like(values, low) if low in (-1, -100) else (self._fractions(own) * low).long()
            values = values.where(self._fractions(own) < 0.5, below)
        if own.dim() == 1 and len(own) > 1 and own[0] == 0 and (own.diff() >= 0).all():  # Offsets.
            values = values.sort().values
            values[0] = 0
        return values

    def _fractions(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=torch.float64, device="cpu").uniform_(generator=self._generator)


def _call_of(fault: WrongElements) -> OpCall:
    return fault.outcome.case.as_it_was(fault.outcome.wide)


def _slots(case: OpCall) -> list[Slot]:
    """List the arguments that hold data. Sizes, options and what a forward op saves are left out."""
    slots: list[Slot] = []
    for argument in case.op.arguments:
        if argument.name in SAVED.get(case.op.packet, ()):
            continue
        value = case.values.get(argument.name)
        takes_data = "Tensor" in str(argument.type) or "number" in str(argument.type)
        for position, item in enumerate(value) if isinstance(value, list | tuple) else [(None, value)]:
            is_number = isinstance(item, int | float) and item not in CONSTANTS and not math.isnan(item)
            if item.numel() if isinstance(item, Tensor) else is_number and takes_data:
                slots.append((argument.name, position))
    return slots


def _get(case: OpCall, slot: Slot) -> Any:
    name, position = slot
    return case.values[name] if position is None else case.values[name][position]


def _with(case: OpCall, slot: Slot, value: Any) -> OpCall:
    name, position = slot
    if position is not None:
        value = [*case.values[name][:position], value, *case.values[name][position + 1 :]]
    return OpCall(case.op, case.values | {name: value})


def _names(slots: list[Slot]) -> list[str]:
    return list(dict.fromkeys(name for name, _ in slots))
