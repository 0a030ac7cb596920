"""Which operand of a refused operation is out of place, and how it got there."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from torchsan.checks.labels import device_name, finding, label, labels, name_of, rewritten, where
from torchsan.compat.internals import plain_attributes, tree_leaves
from torchsan.findings import Edit, Finding, Label, Rule
from torchsan.probe import data_parallel, source
from torchsan.probe.faults import MixedDevices
from torchsan.probe.origins import CPU, How, Origin, origin_of
from torchsan.probe.scene import Scene

TAKE_NO_DEVICE = ("Tensor", "from_numpy", "frombuffer")


class Holder(NamedTuple):
    """A plain attribute of a running module, with the stray somewhere inside."""

    module: nn.Module
    name: str
    holds_layers: bool

    @property
    def is_container(self) -> bool:
        return not isinstance(vars(self.module)[self.name], torch.Tensor)


@dataclass
class Stray:
    fault: MixedDevices
    tensor: torch.Tensor
    partner: torch.Tensor
    """An operand that is where the operation should run."""

    @property
    def origin(self) -> Origin:
        return origin_of(self.tensor)

    @property
    def scene(self) -> Scene:
        return self.fault.scene

    @property
    def name(self) -> str:
        return name_of(self.tensor, self.scene)

    def explained(self, rule: Rule, message: str, *, cause: Label | None, fix: str, **more: Any) -> Finding:
        operation = self.fault.operation if " " in self.fault.operation else f"`{self.fault.operation}`"
        symptom = f"{operation} gets {self.name} on {where(self.tensor)}, and the rest on {where(self.partner)}"
        trail = [*more.pop("trail", []), *labels(origin_label(origin_of(self.partner), "the other operand"))]
        return finding(rule, self.scene, message, cause=cause, symptom=symptom, fix=fix, trail=trail, **more)

    @functools.cached_property
    def holder(self) -> Holder | None:
        for module in self.scene.modules:
            for part in module.modules():
                for name, value in plain_attributes(part).items():
                    for held, is_layer in _tensors_in(value):
                        if origin_of(held).shares_source_with(self.origin) or held is self.tensor:
                            return Holder(part, name, is_layer)
        return None


def _tensors_in(value: Any) -> Iterator[tuple[torch.Tensor, bool]]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf, isinstance(leaf, nn.Parameter)
        elif isinstance(leaf, nn.Module):
            yield from ((tensor, True) for tensor in (*leaf.parameters(), *leaf.buffers()))


def stray_in(fault: MixedDevices) -> Stray:
    home = _home(fault)
    strays = [tensor for tensor in fault.operands if tensor.get_device() != home]
    partner = next(tensor for tensor in fault.operands if tensor.get_device() == home)
    # A CPU tensor before one on another GPU, and a 0-dim one last.
    return Stray(fault, max(strays, key=lambda t: (t.dim() > 0, not t.is_cuda, origin_of(t).weight)), partner)


def _home(fault: MixedDevices) -> int:
    on_gpu = [tensor for tensor in fault.operands if tensor.is_cuda]
    running = data_parallel.running_replica()
    if running and any(tensor.get_device() == running[1].device for tensor in on_gpu):
        return running[1].device
    # Weights were put where they are on purpose. Failing those, the latest arrival is the likelier mistake.
    return min(on_gpu, key=lambda tensor: (not _is_weight(tensor), origin_of(tensor).weight)).get_device()


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def origin_label(origin: Origin, subject: str = "") -> Label | None:
    place = device_name(origin.device)
    if origin.how is How.CREATED and origin.is_direct:
        is_implicit = origin.device == CPU and not origin.names_device and origin.function not in TAKE_NO_DEVICE
        story = f"created on {place}" + (", because no device is given" if is_implicit else "")
    else:
        stories = {How.MOVED: "moved to {}", How.BATCH: "leaves the DataLoader on {}", How.GATHERED: "gathered on {}"}
        story = stories.get(origin.how, "comes into being on {}").format(place)
    if subject:
        story = f"{subject}{' stems from here' if origin.is_derived else ''}: {story}"
    return label(origin.site, story)


def device_expression(origin: Origin, scene: Scene, device: torch.device) -> str | None:
    """How the code that made a tensor could name the right device, if that code is still running."""
    frame = scene.frame_running(origin.site.code) if origin.site else None
    if frame is None:
        return None
    code, local = frame.f_code, frame.f_locals
    for name in code.co_varnames[: code.co_argcount]:
        if isinstance(local.get(name), torch.Tensor) and local[name].device == device:
            return f"{name}.device"
    for name, value in (*local.items(), *frame.f_globals.items()):
        is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] == "cuda")
        if is_device and str(value) in ("cuda", str(device)):
            return str(name)
    return None


def with_device(origin: Origin, expression: str | None) -> Edit | None:
    """The factory call, told where to create its tensor."""
    call = source.call_at(origin.site) if origin.site and origin.is_direct and origin.how is How.CREATED else None
    if call is None or expression is None or origin.names_device:
        return None
    arguments: list[Any] = [*call.args, *call.keywords]
    if origin.function in TAKE_NO_DEVICE or not arguments or any(isinstance(a, ast.GeneratorExp) for a in arguments):
        return rewritten(origin.site, call, f"{{}}.to({expression})")
    last = max(arguments, key=lambda argument: (argument.end_lineno, argument.end_col_offset))
    return rewritten(origin.site, last, f"{{}}, device={expression}")
