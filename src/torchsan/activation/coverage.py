"""Log which families of checks have had something to look at. The supervisor knows it of the ranks' checks."""

import os

import torch

from torchsan.config import ProbeOptions
from torchsan.events import EventWriter, Kind
from torchsan.probe import bus
from torchsan.probe.episodes import NewEpisode
from torchsan.probe.faults import InvalidOrdinal
from torchsan.probe.happenings import Crash, Exit, Step
from torchsan.probe.parallel_call import ReplicasStarting
from torchsan.probe.patches import Patches
from torchsan.virtual import memory

VISIBLE = "CUDA_VISIBLE_DEVICES"


def install(patches: Patches, options: ProbeOptions, log: EventWriter) -> None:
    covered: set[str] = set()
    refused: list[int] = []

    def cover(*families: str) -> None:
        if not covered.issuperset(families):
            covered.update(families)
            log.write(Kind.COVERED, families=sorted(covered))

    def look_at_gpus(_: object) -> None:
        if "device" not in covered and torch.cuda.is_initialized():
            cover("device", *["portability"] * bool(options.virtual_gpus))

    def look_for_fallback(happening: Step | Exit) -> None:
        """Notice a script that asked for a GPU which is not there, and went on without any."""
        if isinstance(happening, Step) and happening.count > 1:
            return
        visible = os.environ.get(VISIBLE, "").replace(" ", "")
        if visible and not visible.startswith("-") and not torch.cuda.is_initialized():
            if torch.cuda.device_count() == 0:
                log.write(Kind.NO_GPU, asked=f"{VISIBLE}={visible}")
        elif refused and isinstance(happening, Step) and not memory.ledger.has_allocated:
            log.write(Kind.NO_GPU, asked=f"cuda:{refused[0]}")

    for kind in Step, Crash, Exit:
        bus.subscribe(patches, kind, look_at_gpus)
    bus.subscribe(patches, Step, look_for_fallback)
    bus.subscribe(patches, Exit, look_for_fallback)
    bus.subscribe(patches, InvalidOrdinal, lambda fault: refused.extend([] if refused else [fault.index]))
    bus.subscribe(patches, NewEpisode, lambda _: refused.clear())
    bus.subscribe(patches, Step, lambda _: cover("numeric"))
    bus.subscribe(patches, ReplicasStarting, lambda _: cover("dataparallel"))
    bus.subscribe(patches, NewEpisode, lambda _: covered.clear())
