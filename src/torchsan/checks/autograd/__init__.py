"""Errors from the graph or the scaler, whose message hides the cause."""

from torchsan.checks.autograd import checkpoints, writes
from torchsan.checks.check import Covered, Observer
from torchsan.probe.events.loop import Backward, GraphUsed, Wrote

COVERED = Covered((Backward, GraphUsed))
OBSERVERS = [Observer(writes.install, (Wrote,)), Observer(checkpoints.install, (Wrote,))]
