"""Memory that grows without end."""

from torchsan.checks.check import Covered
from torchsan.probe import core
from torchsan.probe.events.loop import Step

COVERED = Covered((Step,), lambda: core.steps_done() > 2)
