"""Findings for the NaNs, infinities, exploding scale and unwritten memory that `torchsan.numeric` detects."""

from torchsan import numeric
from torchsan.checks.check import Covered, Observer
from torchsan.numeric.events import NonFinite
from torchsan.numeric.unwritten import Unwritten, UnwrittenUsed
from torchsan.probe import bus, core
from torchsan.probe.events.loop import CompiledStep, Step, StepByHand
from torchsan.probe.patches import Patches


def _follow_unwritten(_: Patches) -> None:
    if core.current.options.virtual_gpus:  # Only they tell of memory that is left empty.
        bus.attach(Unwritten)


COVERED = Covered((Step, StepByHand, CompiledStep), lambda: not core.current.options.full_size)
OBSERVERS = [Observer(numeric.install, (NonFinite,)), Observer(_follow_unwritten, (UnwrittenUsed,))]
