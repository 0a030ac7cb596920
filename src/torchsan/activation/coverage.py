"""Log which families of checks have had something to look at. The supervisor knows it of the ranks' checks."""

import torch

from torchsan.config import ProbeOptions
from torchsan.events import EventWriter, Kind
from torchsan.probe import bus
from torchsan.probe.episodes import NewEpisode
from torchsan.probe.happenings import Crash, Exit, Step
from torchsan.probe.parallel_call import ReplicasStarting
from torchsan.probe.patches import Patches


def install(patches: Patches, options: ProbeOptions, log: EventWriter) -> None:
    covered: set[str] = set()

    def cover(*families: str) -> None:
        if not covered.issuperset(families):
            covered.update(families)
            log.write(Kind.COVERED, families=sorted(covered))

    def look_at_gpus(_: object) -> None:
        if "device" not in covered and torch.cuda.is_initialized():
            cover("device", *["portability"] * bool(options.virtual_gpus))

    for kind in Step, Crash, Exit:
        bus.subscribe(patches, kind, look_at_gpus)
    bus.subscribe(patches, Step, lambda _: cover("numeric"))
    bus.subscribe(patches, ReplicasStarting, lambda _: cover("dataparallel"))
    bus.subscribe(patches, NewEpisode, lambda _: covered.clear())
