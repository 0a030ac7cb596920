"""Findings for the NaNs, infinities and exploding scale that `torchsan.numeric` detects."""

from torchsan.checks.check import Covered
from torchsan.probe.events.loop import Step

COVERED = Covered((Step,))
