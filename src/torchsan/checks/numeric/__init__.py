"""Findings for the NaNs, infinities and exploding scale that `torchsan.numeric` detects."""

from torchsan.checks.check import Covered
from torchsan.probe.loop_events import Step

COVERED = Covered((Step,))
