"""What nn.DataParallel's scatter, replicas or gather do to the program."""

from torchsan.checks.check import Covered
from torchsan.probe.dataparallel.parallel_call import ReplicasStarting

COVERED = Covered((ReplicasStarting,))
