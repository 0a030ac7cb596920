"""The always-on watch for NaN and exploding scale. Read `watch`, then `recorder`, `replay` and `inspector`."""

from torchsan.numeric.hooks import Hooks
from torchsan.probe import bus
from torchsan.probe.episodes import NewEpisode
from torchsan.probe.patches import Patches


def install(patches: Patches) -> None:
    """Last of all that wrap torch, because each episode gets a new watch."""
    own = Patches()

    def start(_: object = None) -> None:
        own.undo()
        Hooks().install(own)

    patches.on_undo(own.undo)
    bus.subscribe(patches, NewEpisode, start)
    start()
