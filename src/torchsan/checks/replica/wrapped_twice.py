"""DDP's module holds another DDP."""

from torch.nn.parallel import DistributedDataParallel

from torchsan.checks.check import on
from torchsan.checks.labels import label_at, labels
from torchsan.findings import Finding
from torchsan.findings.rules.replica import WRAPPED_TWICE
from torchsan.probe.core import When
from torchsan.probe.distributed.wrappers import wrapped_by
from torchsan.probe.events.loop import ModelCall


@on(ModelCall, when=When.FIRST)
def wrapped_twice(call: ModelCall) -> Finding | None:
    if not isinstance(call.module, DistributedDataParallel) or (outer := wrapped_by(call.module)) is None:
        return None
    for part in call.module.module.modules():
        inner = wrapped_by(part) if isinstance(part, DistributedDataParallel) else None
        if inner and inner.group == outer.group and not inner.synchronised.isdisjoint(outer.synchronised):
            cause = label_at(outer.stack, "wraps what is parallel already")
            return Finding(
                WRAPPED_TWICE,
                "a module is inside two DDP wrappers, and each of them averages its gradients",
                cause,
                symptom=cause,
                trail=labels(label_at(inner.stack, "the first wrapper")),
                fix="wrap the model once; to wrap it anew, give DDP the old wrapper's `.module`",
            )
    return None
