"""Work on a stream, a copy or a collective that is used before it is known to have ended. Start at `tracker`."""

from torchsan.checks.check import Covered, Observer
from torchsan.checks.race.tracker import RaceFound, Tracker
from torchsan.probe import bus, core
from torchsan.probe.events.loop import Step
from torchsan.probe.events.program import Crash, Exit

COVERED = Covered((Step, Crash, Exit), lambda: core.of_episode(Tracker).has_tracked)
OBSERVERS = [Observer(lambda _: bus.attach(Tracker), (RaceFound,))]
