"""Findings for the NaNs, infinities and exploding scale that `torchsan.numeric` detects."""

from torchsan.probe.loop_events import Step
from torchsan.checks.check import Covered

COVERED = Covered((Step,))
