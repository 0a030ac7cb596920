"""A tensor, generator or process on the wrong device."""

import torch

from torchsan.checks.check import Covered
from torchsan.probe.happenings import Crash, Exit
from torchsan.probe.loop_events import Step

COVERED = Covered((Step, Crash, Exit), lambda: torch.cuda.is_initialized())
