"""DataParallel's module holds another DataParallel."""

from torch import nn

from torchsan.checks.check import on
from torchsan.checks.labels import finding, label_at, labels
from torchsan.compat.internals import is_replica
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import WRAPPED_TWICE
from torchsan.probe.code.frames import Stack
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel import data_parallel
from torchsan.probe.dataparallel.parallel_call import ParallelFailure, ReplicasStarting
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.loop.constructions import built_at


class WrappedTwice:
    def __init__(self) -> None:
        self._wrappings: tuple[Stack, Stack] | None = None
        """Where the outer and the inner wrapper of the running call were made. Their replicas do not know."""

    @on(ReplicasStarting)
    def starting(self, start: ReplicasStarting) -> None:
        if not is_replica(module := start.call.module):
            inner = next((each for each in module.modules() if isinstance(each, nn.DataParallel)), None)
            self._wrappings = None
            if inner is not None and inner.device_ids:
                outer = [built_at(wrapper) for wrapper in Scene.here().selves(nn.DataParallel)]
                self._wrappings = next(filter(None, outer), start.call.stack), built_at(inner)

    @on(MixedDevices, ParallelFailure, before="device.ddp_device_ids")
    def failed(self, fault: MixedDevices | ParallelFailure) -> Finding | None:
        is_about_devices = isinstance(fault, MixedDevices) or "must have its parameters and buffers" in str(fault.error)
        if self._wrappings is None or data_parallel.running_replica() is None or not is_about_devices:
            return None
        outer, inner = self._wrappings
        return finding(
            WRAPPED_TWICE,
            fault.scene,
            "a module is inside two DataParallel wrappers, so each replica is replicated again",
            cause=label_at(outer, "wraps what is parallel already"),
            trail=labels(label_at(inner, "the first wrapper")),
            symptom="a replica's copies are on the wrong GPU",
            fix="wrap the model once, and keep that wrapper for training and evaluation",
        )
