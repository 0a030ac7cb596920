"""Add up the memory that is allocated and released on each GPU."""

from collections import defaultdict
from dataclasses import dataclass

from torchsan.probe.events.gpu import Allocated, Released
from torchsan.virtual.machine import streams
from torchsan.virtual.machine.block_cache import BlockCache


@dataclass
class Figure:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        if amount > 0:
            self.allocated += amount
            self.peak = max(self.peak, self.current)
        else:
            self.freed -= amount


class Account:
    """One GPU's figures, and the share of it that the process may use."""

    def __init__(self) -> None:
        self.bytes, self.reserved, self.blocks = Figure(), Figure(), Figure()
        self.cache = BlockCache()
        self.times_exhausted = 0
        self.fraction = 1.0

    def empty_cache(self) -> None:
        self.reserved.add(-self.cache.empty())


class Ledger:
    def __init__(self) -> None:
        self.accounts: defaultdict[int, Account] = defaultdict(Account)

    @property
    def has_allocated(self) -> bool:
        return any(account.blocks.allocated for account in self.accounts.values())

    def enter(self, event: Allocated | Released) -> None:
        account, sign = self.accounts[event.gpu], 1 if isinstance(event, Allocated) else -1
        account.bytes.add(sign * event.size)
        account.blocks.add(sign)
        if sign > 0:
            account.reserved.add(account.cache.take(event.block, event.size, streams.current_id(event.gpu).number))
        else:
            account.cache.give_back(event.block)
