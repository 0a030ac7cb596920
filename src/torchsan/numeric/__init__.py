"""The always-on watch for NaN and exploding scale. Read `watch`, then `recorder`, `replay` and `inspector`."""

from torchsan.numeric.hooks import Hooks
from torchsan.probe import bus
from torchsan.probe.episodes import NewEpisode
from torchsan.probe.patches import Patches
from torchsan.probe.renewable import RenewablePatches


def install(patches: Patches) -> None:
    """Last of all that wrap torch, because each episode gets a new watch."""
    own = RenewablePatches()

    def start(_: object = None) -> None:
        own.renew(Hooks().install)

    patches.on_undo(own.undo)
    bus.subscribe(patches, NewEpisode, start)
    start()
