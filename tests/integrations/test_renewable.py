import itertools

from torchsan.probe.patches import Patches
from torchsan.probe.renewable import RenewablePatches


def test_a_wrapper_on_top_stays_and_reaches_the_newest():
    class Target:
        @classmethod
        def trace(cls):
            return ["original"]

    def install(patches):
        episode = next(episodes)
        patches.wrap(Target, "trace", lambda original, cls: [episode, *original(cls)])

    episodes, ours, theirs = itertools.count(), RenewablePatches(), Patches()
    ours.renew(install)
    theirs.wrap(Target, "trace", lambda original, cls: ["theirs", *original(cls)])
    for episode in 1, 2:
        ours.renew(install)
        assert Target.trace() == ["theirs", episode, "original"]
    theirs.undo()
    assert Target.trace() == [2, "original"]
    ours.undo()
    assert Target.trace() == ["original"]
