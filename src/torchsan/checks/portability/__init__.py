"""Legal on the CPU, but refused, different or known to be defective on CUDA."""

import torch

from torchsan.checks.check import Covered, Observer
from torchsan.probe import core
from torchsan.probe.cuda import real_cuda, rnn_modes
from torchsan.probe.cuda.defects import DefectExposed
from torchsan.probe.events.faults import RnnBackwardInEval
from torchsan.probe.events.loop import Step
from torchsan.probe.events.program import Crash, Exit

COVERED = Covered((Step, Crash, Exit), lambda: core.current.options.virtual_gpus and torch.cuda.is_initialized())
OBSERVERS = [Observer(real_cuda.install, (DefectExposed,)), Observer(rnn_modes.install, (RnnBackwardInEval,))]
