"""The module is not on the first of DataParallel's `device_ids`."""

from torchsan.checks.check import on
from torchsan.checks.device.strays import origin_label
from torchsan.checks.device.unmoved_module import construction_of
from torchsan.checks.labels import finding, label, where
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import MODULE_OFF_FIRST_GPU
from torchsan.probe.dataparallel.parallel_call import ParallelFailure
from torchsan.probe.tensors.origins import How, origin_of


@on(ParallelFailure, before="dataparallel.no_parameters")
def off_first_gpu(failure: ParallelFailure) -> Finding | None:
    if failure.call.replicas or "module must have its parameters and buffers" not in str(failure.error):
        return None
    module, first = failure.call.module, failure.call.device_ids[0]
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    elsewhere = {name: tensor for name, tensor in tensors.items() if tensor.get_device() != first}
    name, tensor = next(iter(elsewhere.items()))
    origin, is_whole = origin_of(tensor), len(elsewhere) == len(tensors)
    never_moved = is_whole and origin.how is not How.MOVED
    return finding(
        MODULE_OFF_FIRST_GPU,
        failure.scene,
        f"DataParallel needs the module on cuda:{first}, and {'it' if is_whole else f'`{name}`'} is on {where(tensor)}",
        cause=label(construction_of(module, origin), "is not moved afterwards")
        if never_moved
        else origin_label(origin),
        symptom=f"copies the module from `device_ids[0]`, cuda:{first}",
        fix=f'move the finished model with `.to("cuda:{first}")`',
    )
