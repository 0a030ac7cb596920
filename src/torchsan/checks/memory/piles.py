"""Follow tensors that pile up, to learn whether the script needs them: it comes back to them, or lets old ones go."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchsan.probe import bus, core
from torchsan.probe.events.loop import Batch, ModelCall, Step, Traced
from torchsan.probe.loop.calls import tell_calls
from torchsan.probe.loop.function_mode import MainMode
from torchsan.probe.tensors.origins import storages_of

MOST_CALLS, LEAST_TURNS = 100_000, 2


class Pile:
    """What one holder has gathered. A round is one step or one phase, and a turn one model call or one step."""

    def __init__(self, loop: type, *, is_per_phase: bool, is_one_tensor: bool) -> None:
        self.is_needed = self.is_gathering = False
        """The second tells that one reading of it would explain it, as for an epoch's outputs or an ensemble."""
        self._loop, self._is_per_phase, self._is_one_tensor = loop, is_per_phase, is_one_tensor
        self._storages, self._count, self._per_round = weakref.WeakSet[Any](), 0, 0
        self._read, self._turns = set[int](), set[int]()

    def extend(self, storages: Iterable[Any], per_round: int) -> None:
        self._storages.update(storages)
        self._count, self._per_round = len(self._storages), 0 if self._is_one_tensor else per_round
        self._read, self._turns = set(), set()

    def note_call(self, operands: list[Any], result: object, turn: int) -> None:
        """Count what is read. Within a phase, a cache or a replay buffer is consulted in more than one turn."""
        for storage in filter(self._storages.__contains__, operands):
            if self._is_one_tensor and type(result) is Tensor and result.numel() * result.itemsize > storage.nbytes():
                self._storages.update(storages_of(result))  # This is how it grows.
            else:
                self._read.add(id(storage))
                self._turns.add(turn)
        is_consulted = self._is_per_phase and len(self._turns) >= LEAST_TURNS
        self.is_needed = is_consulted or (self.is_gathering and len(self._read) > self._per_round)

    def note_turn(self, event: object) -> None:
        """Take it for limited if items have gone while its loop goes on."""
        if isinstance(event, self._loop) and not self._is_one_tensor:
            self.is_needed = self._count - len(self._storages) > self._per_round / 2


class Piles:
    """Listens only once there is a pile, and to a limited number of calls."""

    def __init__(self) -> None:
        self.followed: list[Pile] = []
        self._calls = self._turn = 0

    @property
    def sees_calls(self) -> bool:
        return not core.of_episode(MainMode).mode.has_gaps

    @property
    def has_seen_all(self) -> bool:
        return self.sees_calls and self._calls < MOST_CALLS

    def follow(self, pile: Pile) -> None:
        if all(each.owner is not Piles for each in core.current.subscriptions):
            bus.attach(Piles)  # Last, so that it asks for calls after others have stopped asking.
        self.followed.append(pile)
        bus.refresh()
        self._ask_for_calls()

    @bus.on(Step, ModelCall, Batch)
    @bus.only_while(lambda self: self.followed)
    def on_turn(self, event: object) -> None:
        if self.followed:
            self._turn += 1
            for pile in self.followed:
                if not pile.is_needed:
                    pile.note_turn(event)
            self.followed = [pile for pile in self.followed if not pile.is_needed]
            self._ask_for_calls()

    @bus.on(Traced)
    @bus.only_while(lambda self: self.followed and self._calls < MOST_CALLS)
    def on_call(self, call: Traced) -> None:
        if piles := [pile for pile in self.followed if not pile.is_needed]:
            self._calls += 1
            weights = call.module.parameters(recurse=False) if call.module is not None else ()
            operands = [storage for tensor in (*call.operands, *weights) for storage in storages_of(tensor)]
            for pile in piles:
                pile.note_call(operands, call.result, self._turn)
            self._ask_for_calls()

    def _ask_for_calls(self) -> None:
        if self.followed and self._calls < MOST_CALLS:
            tell_calls(1)
