"""DDP's `device_ids` do not match the module."""

from torch.nn.parallel import DistributedDataParallel

from torchsan.checks.check import on
from torchsan.checks.device.strays import origin_label
from torchsan.checks.labels import finding, label, labels, where
from torchsan.findings import Finding
from torchsan.findings.rules.device import DDP_DEVICE_IDS
from torchsan.probe.distributed.wrappers import wrapped_by
from torchsan.probe.events.faults import Failure, MixedDevices
from torchsan.probe.tensors.origins import origin_of

FIX = "move the module to this rank's GPU, and give that one as `device_ids`"


@on(MixedDevices, before="device.optimizer_state")
def inputs_sent_elsewhere(fault: MixedDevices) -> Finding | None:
    for ddp in fault.scene.selves(DistributedDataParallel):
        weight, model = next(ddp.parameters()), wrapped_by(ddp)
        if model and model.stack and ddp.device_ids and ddp.device_ids[0] != weight.get_device():
            return finding(
                DDP_DEVICE_IDS,
                fault.scene,
                f"DDP sends the inputs to cuda:{ddp.device_ids[0]}, and the module is on {where(weight)}",
                cause=label(model.stack[0], f"`device_ids` is {ddp.device_ids}"),
                trail=labels(origin_label(origin_of(weight), "the module")),
                symptom="the inputs meet the weights",
                fix=FIX,
            )
    return None


@on(Failure, before="device.output_left_gpu")
def refused(failure: Failure) -> Finding | None:
    if "DistributedDataParallel device_ids and output_device arguments only work with" not in str(failure.error):
        return None
    message = "`device_ids` is given for a module that is on the cpu, or on several GPUs"
    return finding(DDP_DEVICE_IDS, failure.scene, message, cause=None, symptom="DDP does not move the module", fix=FIX)
