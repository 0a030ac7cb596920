"""What a rank does with the others. It goes into the rank's log, and the supervisor compares the logs."""

import torch.distributed as dist

from torchsan.compat.dispatcher import Registrations
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    from torchsan.probe.distributed import collectives, membership, replicas

    registrations = Registrations()
    patches.on_undo(registrations.close)
    membership.install(patches)
    collectives.install(patches, registrations)
    replicas.install(patches)
