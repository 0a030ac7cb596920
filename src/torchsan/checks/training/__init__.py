"""Programs that run, and learn wrongly or not at all. Read `opening`, then `books`."""

from torchsan.checks.check import Covered, Observer
from torchsan.checks.training import layers, opening, random_streams
from torchsan.probe.events.loop import Step, StepByHand
from torchsan.probe.loop import state_calls

COVERED = Covered((Step, StepByHand), opening.has_values)
OBSERVERS = [
    Observer(opening.install, (opening.Review,)),
    Observer(layers.install, (opening.Review,)),
    Observer(random_streams.install, (opening.Review,)),
    Observer(state_calls.install, state_calls.EVENTS),
]
