"""What nn.DataParallel's scatter, replicas or gather do to the program."""

from torchsan.probe.parallel_call import ReplicasStarting
from torchsan.checks.check import Covered

COVERED = Covered((ReplicasStarting,))
