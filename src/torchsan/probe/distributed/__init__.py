"""Write what this rank does with the others into its log. The supervisor compares the ranks' logs."""

import torch.distributed as dist

from torchsan.compat.dispatcher import Registrations
from torchsan.probe import core
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    from torchsan.probe.distributed import collectives, membership, replicas, wrappers

    registrations = Registrations()
    patches.on_undo(registrations.close)
    membership.install(patches)
    collectives.install(patches, registrations)
    wrappers.install(patches)
    if "replica" not in core.current.options.disable:
        replicas.install(patches)
