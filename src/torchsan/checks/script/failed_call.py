"""Tell what the call that ended the script was given, and by which lines."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from torchsan.checks.check import on
from torchsan.checks.frameworks import blame_layer, library_line
from torchsan.checks.labels import finding, label, labels
from torchsan.checks.script.operands import Line, Operand, sizing_layers
from torchsan.compat.internals import no_torch_function, own_buffers, own_parameters
from torchsan.findings import Finding
from torchsan.findings.rules.script import FAILED_CALL
from torchsan.probe.code import source
from torchsan.probe.code.frames import USER, owner_of, variables_of
from torchsan.probe.code.scene import Scene
from torchsan.probe.dataparallel.data_parallel import original_of, running_replica
from torchsan.probe.events.faults import Failure, Fault
from torchsan.probe.events.loop import CallFailed, ModelFailed
from torchsan.probe.events.program import Unexplained
from torchsan.probe.loop.constructions import built_at
from torchsan.probe.loop.handovers import is_handover
from torchsan.probe.loop.modules import assignment_of
from torchsan.probe.loop.progress import is_hidden
from torchsan.probe.values import tensors_given

ABOUT_OPERANDS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)
MOST_OPERANDS = 6


class Call(NamedTuple):
    error: str
    name: str
    operands: list[Operand]


class FailedCalls:
    """Describes a call as it fails, since the frames of a traceback hold no operand that has no name."""

    def __init__(self) -> None:
        self._latest: Call | None = None
        self._in_replica: tuple[str, Finding | None] | None = None
        self._refusal: str | None = None

    @on(CallFailed)
    def note_call(self, failed: CallFailed) -> None:
        if _is_about_operands(failed.error) and not is_hidden():
            self._latest = _call(failed.error, failed.name, failed.arguments)

    @on(ModelFailed)
    def note_replica(self, _: ModelFailed) -> None:
        """DataParallel passes on only the text of a replica's error, so its frames must be read now."""
        if running_replica() and (error := sys.exception()) and _is_about_operands(error):
            self._in_replica = str(error), self._described(error)

    @on(Fault)
    def note_refusal(self, fault: Fault) -> None:
        """What CUDA refuses has a rule, even if its family is switched off."""
        if not isinstance(fault, Failure):
            self._refusal = str(fault.error)

    @on(Unexplained)
    def failed_call(self, event: Unexplained) -> Finding | None:
        if self._refusal and self._refusal in str(event.errors[0]):
            return None
        for error in filter(_is_about_operands, event.errors):
            is_passed_on = self._in_replica and self._in_replica[0] in str(error)
            if found := self._in_replica[1] if self._in_replica and is_passed_on else self._described(error):
                return found
        return None

    def _described(self, error: BaseException) -> Finding | None:
        scene = Scene.of(error)
        call = self._latest if self._latest and self._latest.error == str(error) else _call_in_frames(error, scene)
        return blame_layer(_finding(error, call, scene), scene) if call.operands else None


def _is_about_operands(error: BaseException) -> bool:
    is_other = isinstance(error, torch.OutOfMemoryError) or str(error).endswith("object is not callable")
    return isinstance(error, ABOUT_OPERANDS) and not is_other


def _call(error: BaseException, name: str, arguments: tuple[object, ...]) -> Call:
    with no_torch_function():
        tensors = list({id(each): each for each in tensors_given(arguments)}.values())
        if len(tensors) > MOST_OPERANDS:  # Of a long list, the odd ones tell the most.
            tensors = list({(each.is_nested or each.shape, each.dtype): each for each in tensors}.values())
        return Call(str(error), name.strip("_"), list(map(Operand.of, tensors[:MOST_OPERANDS])))


def _call_in_frames(error: BaseException, scene: Scene) -> Call:
    """Take the tensors that the line which raised reads. If it is no call, its function gives the name."""
    if not scene.frames:
        return Call("", "", [])
    frame, site = scene.frames[0]
    node = source.call_at(site)
    name = (node and source.called_name(node)) or (site.code.co_name if site != scene.site else "")
    values = [value for node in source.nodes_around(site)[:1] for _, value in source.values_in(node, frame)]
    return _call(error, name, tuple(values))


def _finding(error: BaseException, call: Call, scene: Scene) -> Finding:
    is_about_dtype = "type" in str(error).lower()
    notes, of_layers, of_others = [], list[Line](), list[Line]()
    for number, operand in enumerate(call.operands, 1):
        owner = next(_owners(operand, scene), None)
        name = f"`{type(owner[0]).__name__}.{owner[1]}`" if owner else _name_of(operand, scene) or f"operand {number}"
        notes.append(f"{name}: {operand.description}")
        lines = operand.typed if is_about_dtype else operand.sized if owner else _in_sequence(scene) or operand.sized
        of_layers += _made(*owner) if owner else []
        of_others += [] if owner else [Line(line.site, line.text.format(name)) for line in lines]
    layer = next((each for each in scene.modules[:1] if own_parameters(each) and _is_library(each)), None)
    if layer is not None:  # One line stands for all its weights, which need not be among the operands.
        of_layers = [Line(site, f"builds {scene.path_of(layer)}") for site in built_at(original_of(layer))[:1]]
    lines = [*of_others, *of_layers] if is_about_dtype else [*of_layers, *of_others]
    sites = dict.fromkeys(line for line in lines if line.site != scene.site and not is_handover(line.site))
    marks = labels(*(label(*line) for line in sites))
    is_own_fault = len(call.operands) == 1 and layer is None
    called = f"`{call.name}`" if call.name else "this line"
    return finding(
        FAILED_CALL,
        scene,
        f"what {called} was given when it raised {type(error).__name__}",
        cause=None if is_own_fault or not marks else marks.pop(0),
        symptom="fails here",
        trail=[*marks, *labels(library_line(scene))],
        notes=notes,
        fix="compare the operands with the error above, and change the line that chose the wrong size or dtype",
    )


def _owners(operand: Operand, scene: Scene) -> Iterator[tuple[nn.Module, str]]:
    """Yield each running module that holds the operand, with the attribute's name."""
    for module in scene.modules:
        held = vars(module) | own_parameters(module) | own_buffers(module)
        yield from ((module, name) for name, value in held.items() if id(value) in operand.ids)


def _made(module: nn.Module, name: str) -> list[Line]:
    sites = filter(None, [assignment_of(module, name), *built_at(original_of(module))[:1]])
    return [Line(site, f"makes `{type(module).__name__}.{name}`") for site in sites][:1]


def _name_of(operand: Operand, scene: Scene) -> str | None:
    """Name the operand as the user's line does, or else as the function that raised."""
    named = (*scene.named_values(), *(pair for frame, _ in scene.frames[:1] for pair in variables_of(frame).items()))
    return next((f"`{name}`" for name, value in named if id(value) == operand.ids[0]), None)


def _in_sequence(scene: Scene) -> list[Line]:
    """Find the layers that led to the running one in a Sequential, within which no call is on the tape."""
    match scene.modules:
        case [layer, nn.Sequential() as sequence, *_] if _is_library(layer) and layer in sequence.children():
            return list(sizing_layers(map(original_of, list(sequence)[: list(sequence).index(layer)])))
    return []


def _is_library(module: nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is None or owner_of(code.co_filename) is not USER
