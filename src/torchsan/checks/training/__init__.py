"""Programs that run, and learn wrongly or not at all. Read `opening`, then `books`."""

from torchsan.checks.check import Covered, Observer
from torchsan.checks.training import layers, opening
from torchsan.probe.events.loop import Step, StepByHand

COVERED = Covered((Step, StepByHand), opening.has_values)
OBSERVERS = [
    Observer(opening.install, (opening.Review,)),
    Observer(layers.install, (opening.Review,)),
]
