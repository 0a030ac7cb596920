"""A replica reaches for something that stays on another GPU."""

import functools

from torchsan.checks.check import on
from torchsan.checks.device.strays import Stray, origin_label, stray_in
from torchsan.checks.edits import as_buffer
from torchsan.checks.labels import label, labels, where
from torchsan.compat.internals import plain_attributes
from torchsan.findings import Finding
from torchsan.findings.rules.dataparallel import BOUND_TO_ORIGINAL, PINNED_TO_ONE_GPU
from torchsan.probe.dataparallel import data_parallel
from torchsan.probe.dataparallel.parallel_call import ParallelCall
from torchsan.probe.events.faults import MixedDevices
from torchsan.probe.loop.modules import assignment_of
from torchsan.probe.tensors.origins import Attribute


@on(MixedDevices, before="device.output_left_gpu")
def pinned(fault: MixedDevices) -> Finding | None:
    running, stray = data_parallel.running_replica(), stray_in(fault)
    if running is None or not stray.tensor.is_cuda:
        return None
    call, replica = running
    if found := _bound_to_original(call, stray):
        return found
    attribute, holder, gpu = stray.origin.attribute, stray.holder, where(stray.tensor)
    if attribute is None and holder and not holder.is_container and (site := assignment_of(holder.module, holder.name)):
        attribute = Attribute(type(holder.module), holder.name, site)
    more = {"trail": labels(label(call.site, f"runs a replica on cuda:{replica.device}"))}
    if attribute:
        message = (
            f"`{attribute.owner.__name__}.{attribute.name}` is a plain attribute, so it "
            f"stays on {gpu} for every replica"
        )
        cause = label(attribute.site, "replicas get copies of parameters and buffers only", whole_statement=True)
        return stray.explained(
            PINNED_TO_ONE_GPU, message, cause=cause, fix="register it as a buffer", edits=as_buffer(attribute), **more
        )
    if holder and holder.holds_layers:
        name = f"{type(holder.module).__name__}.{holder.name}"
        message = f"the layers in `{name}` are not submodules, so they stay on {gpu} for every replica"
        fix = "keep them in an `nn.ModuleList` or `nn.ModuleDict`"
        return stray.explained(
            PINNED_TO_ONE_GPU, message, cause=origin_label(stray.origin), fix=fix, subject=name, **more
        )
    message = f"the replica on cuda:{replica.device} uses {stray.name}, which is on {gpu}"
    fix = "inside `forward`, take the device from the input, as in `x.device`; keep lasting tensors in buffers"
    return stray.explained(PINNED_TO_ONE_GPU, message, cause=origin_label(stray.origin), fix=fix, **more)


def _bound_to_original(call: ParallelCall, stray: Stray) -> Finding | None:
    originals = {id(module): module for module in call.module.modules()}
    if not any(id(module) in originals for module in stray.scene.modules):
        return None
    running: set[object] = {site.code for _, site in stray.scene.frames}
    for module in originals.values():
        for name, value in plain_attributes(module).items():
            function = value.func if isinstance(value, functools.partial) else value
            if getattr(function, "__code__", None) in running:
                site = assignment_of(module, name)
                return stray.explained(
                    BOUND_TO_ORIGINAL,
                    (
                        f"`{type(module).__name__}.{name}` is bound to the original module, whose "
                        f"weights are on {where(stray.tensor)}"
                    ),
                    cause=label(site, "replicas copy this reference as it is", whole_statement=True),
                    fix="make it an ordinary method, or store a name and look the method up in `forward`",
                )
    return None
