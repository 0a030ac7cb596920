"""A tensor, generator or process on the wrong device."""

import torch

from torchsan.checks.check import Covered
from torchsan.probe.events.loop import Step
from torchsan.probe.events.program import Crash, Exit

COVERED = Covered((Step, Crash, Exit), lambda: torch.cuda.is_initialized())
