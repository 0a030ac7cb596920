"""What nn.DataParallel's scatter, replicas or gather do to the program."""

from torchsan.checks.check import Covered, Observer
from torchsan.probe.dataparallel.data_parallel import watch_inputs
from torchsan.probe.dataparallel.lost_writes import LostWrites, WriteLost
from torchsan.probe.dataparallel.parallel_call import ReplicasReturned, ReplicasStarting

COVERED = Covered((ReplicasStarting,))
OBSERVERS = [Observer(LostWrites, (WriteLost,)), Observer(watch_inputs, (ReplicasReturned,))]
