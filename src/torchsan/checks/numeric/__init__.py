"""Findings for the NaNs, infinities and exploding scale that `torchsan.numeric` detects."""

from torchsan import numeric
from torchsan.checks.check import Covered, Observer
from torchsan.numeric.events import NonFinite
from torchsan.probe.events.loop import Step

COVERED = Covered((Step,))
OBSERVERS = [Observer(numeric.install, (NonFinite,))]
