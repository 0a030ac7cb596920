"""Where NCCL differs from gloo: the order of a pair's sends and receives, and which waits are sure to hold."""

from collections import deque
from collections.abc import Sequence

from torchsan.runlog.ranks import Issued
from torchsan.supervisor.ranks.model import Group, Meeting, RankCall

MAY_BE_BUFFERED = ("send", "broadcast", "reduce", "gather", "scatter")
"""A rank that only gives may be done before the others have begun."""
Pair = tuple[Group, frozenset[int]]


class PairQueues:
    """Two ranks' unbatched sends and receives run in order, so the n-th of one meets the n-th of the other."""

    def __init__(self) -> None:
        self._ahead: dict[Pair, deque[RankCall] | None] = {}
        """The calls of the rank that has made more. None once the order is no longer known."""

    def clash(self, call: RankCall, meeting: Meeting) -> RankCall | None:
        """Return the peer's call at the same position, if both send or both receive."""
        pair, records = (meeting.group, frozenset(meeting.members)), map(_record, (call, *meeting.calls.values()))
        if len({record.is_queued for record in records}) > 1:  # One side has batched it.
            self._ahead[pair] = None
        if not _record(call).is_queued or (ahead := self._ahead.setdefault(pair, deque())) is None:
            return None
        if not ahead or ahead[0].rank is call.rank:
            ahead.append(call)
        elif _record(other := ahead.popleft()).operation == _record(call).operation:
            self._ahead[pair] = None
            return other
        return None


def holds_host(call: RankCall) -> bool:
    """Whether a wait for the call stops the rank itself. NCCL's stops only a stream, unless it has to connect."""
    return not _is_real_nccl(call) or _record(call).operation == "barrier" or _connects(call)


def may_finish_alone(call: RankCall) -> bool:
    return not holds_host(call) and _record(call).operation in MAY_BE_BUFFERED


def is_sure_cycle(waits: Sequence[RankCall]) -> bool:
    """Whether the waits all hold hosts, or all hold streams. A host that runs ahead of its stream may end the cycle."""
    on_streams = (_is_real_nccl(call) and not _connects(call) for call in waits)
    return all(map(holds_host, waits)) or (all(on_streams) and not any(map(may_finish_alone, waits)))


def _connects(call: RankCall) -> bool:
    return _record(call).is_queued and _record(call).is_blocking


def _is_real_nccl(call: RankCall) -> bool:
    return call.rank.groups[_record(call).group].backend == "nccl" and not call.rank.is_virtual


def _record(call: RankCall) -> Issued:
    assert isinstance(call.record, Issued)
    return call.record
