"""What the ranks did on their way to a fault, with ranks that went the same way together."""

import itertools
from collections.abc import Iterator

from torchsan.findings.timeline import Lane, Moment, Timeline
from torchsan.runlog.ranks import Left
from torchsan.supervisor.ranks.model import Rank, RankCall
from torchsan.supervisor.ranks.replay import Job
from torchsan.supervisor.ranks.wording import describe, place

MOST_LANES, MOST_SHARED, MOST_OWN = 6, 6, 10
GAP = Moment("gap", "and so on")


def timeline_of(job: Job, earlier: tuple[RankCall, RankCall] | None = None) -> Timeline:
    """Build the timeline. `earlier` is a pair of calls that matched, though the ranks had already parted."""
    fork = earlier[0].meeting.calls if earlier and earlier[0].meeting else {}
    ways: dict[tuple[Moment, ...], list[int]] = {}
    for number, rank in sorted(job.ranks.items()):
        ways.setdefault(tuple(_way(rank, _latest(job, rank), fork.get(number))), []).append(number)
    steps = zip(*(way[:-1] for way in ways), strict=False)
    shared = [step[0] for step in itertools.takewhile(lambda step: len(set(step)) == 1, steps)]
    lanes = [Lane(ranks, _shortened(way[len(shared) :])) for way, ranks in ways.items()]
    if len(lanes) > MOST_LANES:  # The ranks of the proof come first, and then the usual ways.
        named = {job.proof.one.rank.number, job.proof.other.rank.number} if job.proof else set()
        lanes.sort(key=lambda lane: (named.isdisjoint(lane.ranks), -len(lane.ranks)))
        rest = sorted(number for lane in lanes[MOST_LANES - 1 :] for number in lane.ranks)
        lanes[MOST_LANES - 1 :] = [Lane(rest, [Moment("gap", f"{len(lanes) - MOST_LANES + 1} other ways")])]
    if unlogged := [number for number in range(job.world) if number not in job.ranks]:
        lanes.append(Lane(unlogged, [Moment("gap", "no log" if len(job.played) == job.world else "not played")]))
    return Timeline(shared[-MOST_SHARED:], lanes)


def _latest(job: Job, rank: Rank) -> RankCall | None:
    """The call at which the rank is stuck, has gone wrong or has left."""
    meeting = job.proof.one.meeting if job.proof else None
    return (meeting.calls.get(rank.number) if meeting else None) or rank.waiting_in or rank.left


def _way(rank: Rank, latest: RankCall | None, fork: RankCall | None) -> Iterator[Moment]:
    if fork is not None and fork is not latest:
        yield from _landmarks(fork)
        yield _collective(fork)
        if fork not in list(rank.recent)[-2:]:
            yield GAP
    else:
        yield from map(_collective, list(itertools.takewhile(lambda call: call is not latest, rank.recent))[-1:])
    if latest is None:
        yield Moment("busy", "in its own code")
        return
    yield from _landmarks(latest)
    if isinstance(latest.record, Left):
        yield Moment("left", f"ends with {describe(latest)}", place(latest.stack))
    else:
        yield Moment("waiting", f"waits in {describe(latest)}", place(latest.stack))


def _landmarks(call: RankCall) -> list[Moment]:
    return [Moment("landmark", landmark.kind, place(landmark.stack)) for landmark in call.path[1:]]


def _collective(call: RankCall) -> Moment:
    return Moment("collective", describe(call), place(call.stack))


def _shortened(way: tuple[Moment, ...]) -> list[Moment]:
    return list(way if len(way) <= MOST_OWN else [*way[: MOST_OWN // 2], GAP, *way[1 - MOST_OWN // 2 :]])
