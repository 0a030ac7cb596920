"""The race checker against a brute-force model, on seeded random programs of streams, events, copies and collectives.

For each call, the model keeps the set of all calls that end before it. It compares accesses element by element.
"""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from torchsan.checks.race.tracker import RaceFound
from torchsan.probe import bus, core

PROGRAMS, LENGTH, SIZE = 200, 40, 4
STREAMS, SLOTS = range(3), range(2)
PARTS = [slice(None), slice(2), slice(2, None), slice(None, None, 2), slice(1, None, 2)]
KINDS = {
    "read": 4,
    "write": 4,
    "renew": 3,
    "download": 2,
    "upload": 2,
    "host_read": 2,
    "host_write": 2,
    "reduce": 1,
    "wait_stream": 4,
    "record": 2,
    "wait_event": 2,
    "record_stream": 2,
    "wait_work": 2,
    "sync_stream": 0.5,
    "sync_event": 0.5,
    "sync_device": 0.2,
    "item": 0.5,
    "blocking_upload": 0.3,
}


class Model:
    def __init__(self):
        self.before = {lane: frozenset() for lane in (*STREAMS, "host", "nccl")}
        self.marks = {}
        self.accesses = {(side, slot): [] for side in ("gpu", "pinned") for slot in SLOTS}
        self.pools, self.recorded = dict.fromkeys(SLOTS, 0), {slot: set() for slot in SLOTS}
        self.freed = {stream: [] for stream in STREAMS}

    def touch(self, call, lane, *accesses):
        """Queue work on a lane, and return whether it races."""
        ended = self.before[lane] = self.before[lane] | self.before["host"] | {call}
        races = False
        for memory, part, writes in accesses:
            elements = set(range(SIZE)[part])
            for other, _, its_elements, it_writes in self.accesses[memory]:
                races |= other not in ended and bool(elements & its_elements) and (writes or it_writes)
            self.accesses[memory].append((call, lane, elements, writes))
        return races

    def wait(self, lane, calls):
        self.before[lane] |= calls

    def run(self, call, kind, stream, other, slot, part):
        gpu, pinned = ("gpu", slot), ("pinned", slot)
        match kind:
            case "read" | "write":
                return self.touch(call, stream, (gpu, part, kind == "write"))
            case "host_read" | "host_write":
                return self.touch(call, "host", (pinned, part, kind == "host_write"))
            case "download" | "upload":
                part = part if part.step is None else PARTS[0]
                return self.touch(call, stream, (gpu, part, kind == "upload"), (pinned, part, kind == "download"))
            case "item" | "blocking_upload":
                races = self.touch(call, stream, (gpu, slice(1), kind != "item"))
                self.wait("host", self.before[stream])
                return races
            case "reduce":
                self.wait("nccl", self.before[stream])
                races = self.touch(call, "nccl", (gpu, PARTS[0], True))
                self.marks["work", other] = self.before["nccl"]
                return races
            case "renew" if any(lane == "nccl" for _, lane, *_ in self.accesses[gpu]):
                return None  # When it is freed would depend on who holds the collective's handle.
            case "renew":
                held = set().union(*(self.before[each] for each in self.recorded[slot]))
                uses = [use for use, *_ in self.accesses[gpu] if use not in held]
                self.freed[self.pools[slot]] += uses
                self.accesses[gpu], self.pools[slot], self.recorded[slot] = [], stream, set()
                self.touch(call, stream, (gpu, PARTS[0], True))
                return not self.before[stream].issuperset(self.freed[stream])
            case "record_stream":
                self.recorded[slot].add(stream)
            case "record":
                self.marks["event", other] = self.before[stream]
            case "wait_stream":
                self.wait(stream, self.before[other])
            case "wait_event" | "wait_work":
                self.wait(stream, self.marks.get((kind.removeprefix("wait_"), other), frozenset()))
            case "sync_event":
                self.wait("host", self.marks.get(("event", other), frozenset()))
            case "sync_stream":
                self.wait("host", self.before[stream])
            case "sync_device":
                self.wait("host", frozenset().union(*self.before.values()))
        return False


class Machine:
    def __init__(self):
        self.gpu = [torch.zeros(SIZE, device="cuda") for _ in SLOTS]
        self.pinned = [torch.zeros(SIZE, pin_memory=True) for _ in SLOTS]
        sums = [torch.zeros((), device="cuda") for _ in STREAMS]
        self.streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        self.events, self.works = [torch.cuda.Event() for _ in STREAMS], {}
        self.sums = dict(zip(self.streams, sums, strict=True))

    def run(self, kind, stream, other, slot, part):
        whole = part if part.step is None else PARTS[0]
        with torch.cuda.stream(stream := self.streams[stream]):
            match kind:
                case "read":
                    torch.sum(self.gpu[slot][part], 0, out=self.sums[stream])
                case "write":
                    self.gpu[slot][part].add_(1)
                case "host_read":
                    self.pinned[slot][part].tolist()
                case "host_write":
                    self.pinned[slot][part] = 1
                case "download":
                    self.pinned[slot][whole].copy_(self.gpu[slot][whole], non_blocking=True)
                case "upload":
                    self.gpu[slot][whole].copy_(self.pinned[slot][whole], non_blocking=True)
                case "item":
                    self.gpu[slot][0].item()
                case "blocking_upload":
                    self.gpu[slot][:1].copy_(torch.ones(1))
                case "reduce":
                    self.works[other] = dist.all_reduce(self.gpu[slot], async_op=True)
                case "renew":
                    self.gpu[slot] = None
                    self.gpu[slot] = torch.zeros(SIZE, device="cuda")
                case "record_stream":
                    self.gpu[slot].record_stream(stream)
                case "record":
                    self.events[other].record()
                case "wait_stream":
                    stream.wait_stream(self.streams[other])
                case "wait_event":
                    self.events[other].wait()
                case "wait_work" if other in self.works:
                    self.works[other].wait()
                case "sync_event":
                    self.events[other].synchronize()
                case "sync_stream":
                    stream.synchronize()
                case "sync_device":
                    torch.cuda.synchronize()


def random_program(seed):
    """Return calls of which only the last may race, and whether it does. Most calls that would race are left out."""
    draw, model, calls = random.Random(seed), Model(), []
    while len(calls) < LENGTH:
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        call = kind, *map(draw.choice, (STREAMS, STREAMS, SLOTS, PARTS))
        races = (trial := copy.deepcopy(model)).run(len(calls), *call)
        if races and draw.random() < 0.06:
            return [*calls, call], True
        if races is False:
            model, calls = trial, [*calls, call]
    return calls, False


@pytest.mark.usefixtures("two_gpus")
def test_no_miss_and_no_false_alarm():
    found, endings = [], Counter()
    bus.subscribe(RaceFound, lambda race: found.append(race.is_reuse))
    bus.subscribe(bus.ListenerFailed, found.append)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for seed in range(PROGRAMS):
            calls, races = random_program(seed)
            core.current.begin_episode()
            machine = Machine()
            for position, call in enumerate(calls):
                machine.run(*call)
                assert bool(found) == (races and position == len(calls) - 1), (seed, calls[: position + 1])
            endings[calls[-1][0] if races else "no race"] += 1
            found.clear()
    finally:
        dist.destroy_process_group()
    assert endings["no race"] > PROGRAMS / 5
    assert set(endings) >= {"read", "write", "renew", "download", "upload", "host_read", "host_write", "reduce"}
