"""Give a forked child an episode of its own, so that nothing in it reads or frees what is on its parent's GPU."""

from torchsan.probe import bus, core
from torchsan.probe.core import Episode


class _Inherited(list[Episode]):
    """The episodes of the parents, kept alive: even to free pinned memory is a call into CUDA."""


def begin_own_episode() -> None:
    """Start afresh, but for the count of steps and the state whose class says `outlives_fork`."""
    probe, parents = core.current, core.current.episode
    core.of_probe(_Inherited).append(parents)
    with bus.muted():
        probe.begin_episode()
    probe.episode.steps = parents.steps
    probe.episode.state.update({kind: each for kind, each in parents.state.items() if hasattr(kind, "outlives_fork")})
