"""Write what this rank does with the others into its log. The supervisor compares the ranks' logs."""

import torch.distributed as dist

from torchsan.compat.dispatcher import Registrations
from torchsan.probe import core
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    from torchsan.probe.distributed import collectives, membership, rank, replicas, splits, wrappers
    from torchsan.probe.distributed.frozen import Frozen
    from torchsan.probe.distributed.landmarks import Landmarks
    from torchsan.probe.distributed.shards import Shards

    registrations = Registrations()
    patches.on_undo(registrations.close)
    compares_replicas = "replica" not in core.current.options.disable
    membership.install(patches, [Landmarks, Shards, Frozen] if compares_replicas else [Landmarks] * rank.logs_calls())
    collectives.install(patches, registrations)
    wrappers.install(patches)
    if compares_replicas:
        replicas.install(patches)
        splits.install(patches)
