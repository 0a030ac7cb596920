"""Findings for the NaNs, infinities, exploding scale and unwritten memory that `torchsan.numeric` detects."""

from torchsan import numeric
from torchsan.checks.check import Covered, Observer
from torchsan.numeric.events import NonFinite
from torchsan.numeric.unwritten import Unwritten, UnwrittenUsed
from torchsan.probe import bus, core
from torchsan.probe.events.loop import Step, StepByHand

COVERED = Covered((Step, StepByHand), lambda: not core.current.options.full_size)
OBSERVERS = [Observer(numeric.install, (NonFinite,)), Observer(lambda _: bus.attach(Unwritten), (UnwrittenUsed,))]
