"""Write a faulty call as a capsule, and rebuild the call from one."""

import hashlib
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsan.compat import dispatcher
from torchsan.compat.interception import is_on_real_gpu
from torchsan.diff.capsule.made_up import Packed
from torchsan.diff.capsule.script import script_for
from torchsan.diff.reference.op_call import OpCall, on_cpu, tensors_of
from torchsan.diff.reference.ops import Op, computes
from torchsan.recordings import Capsule, Phase, TensorLayout
from torchsan.recordings.capsule import ALLOWED, DESCRIPTION, EXPECTED, MOST_TENSOR_BYTES, SCRIPT, SETTING, TENSORS
from torchsan.recordings.records import encode_record
from torchsan.stored.files import Unreadable

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class NoCapsule(Exception):
    pass


def write_capsule(folder: str, contents: Packed, phase: Phase, step: int, settings: list[str], room: float) -> None:
    fault, own_values = contents
    outcome = fault.outcome
    case = outcome.case.as_it_was(outcome.wide)
    stored = {EXPECTED: outcome.expected.contiguous().clone(), ALLOWED: fault.ruling.allowed.contiguous()}
    layouts = {}

    def encoded(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            layouts[name] = TensorLayout(list(value.shape), list(value.stride()), is_on_real_gpu(value))
            stored[name] = on_cpu(value.as_strided([value.untyped_storage().nbytes() // value.element_size()], [1]))
            return {"tensor": name}
        if isinstance(value, list | tuple):
            return [encoded(f"{name}.{position}", item) for position, item in enumerate(value)]
        if isinstance(value, (*CONSTANTS, torch.device)):
            return {"torch": value.type if isinstance(value, torch.device) else str(value).removeprefix("torch.")}
        if value is None or isinstance(value, int | float | str):
            return value
        raise NoCapsule(f"a {type(value).__name__} argument cannot be stored")

    arguments = {name: encoded(name, value) for name, value in case.values.items()}
    if sum(tensor.nbytes for tensor in stored.values()) > min(room, MOST_TENSOR_BYTES):
        raise NoCapsule("its tensors exceed the recording's size; raise --max-size")
    try:
        from safetensors.torch import save

        content = save(stored)
    except ImportError as error:
        raise NoCapsule(f"that environment lacks {error.name}") from error
    except (KeyError, ValueError) as error:
        raise NoCapsule(f"safetensors cannot store {error}") from error
    op, digest = f"{case.op.packet}.{case.op.overload or 'default'}", hashlib.sha256(content).hexdigest()
    device = "cuda" if is_on_real_gpu(outcome.result) else "cpu"
    words = list(dict.fromkeys([device, *(word for word in filter(SETTING.fullmatch, settings) if word != "cuda")]))
    words = [word for word in words if device == "cuda" or not word.startswith("tf32")]
    call = op, arguments, layouts, outcome.number, outcome.rounding
    capsule = Capsule(*call, phase, step, str(torch.__version__), words, digest, own_values)
    script = script_for(capsule, _result_expression(case, outcome.number))
    os.mkdir(folder)
    for name, data in (TENSORS, content), (SCRIPT, script.encode()), (DESCRIPTION, encode_record(capsule)):
        with open(os.path.join(folder, name), "wb") as file:
            file.write(data)


def _result_expression(case: OpCall, number: int) -> str:
    """Where a script finds the result, in the order of `OpCall.results`."""
    written = [
        f"arguments[{name!r}]" + ("" if isinstance(case.values[name], Tensor) else f"[{position}]")
        for name in case.op.written
        for position, _ in enumerate(tensors_of(case.values.get(name)))
    ]
    if number < len(written):
        return written[number]
    return "returned" if case.op.returns == ["Tensor"] else f"returned[{number - len(written)}]"


def unpacked(folder: str, capsule: Capsule, adapt: Callable[[Tensor, bool], Tensor]) -> tuple[OpCall, Tensor, Tensor]:
    """Return a capsule's call, expected result and allowed error. `adapt` places each argument's memory."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    name = "aten::" + capsule.op.removesuffix(".default")
    if name not in dispatcher.operator_names() or not computes(name):
        raise Unreadable(f"torch {torch.__version__} has no op {name} that computes on tensors")
    was_on_gpu = any(layout.is_on_gpu for layout in capsule.layouts.values())

    def decoded(value: Any) -> Any:
        match value:
            case list():
                return list(map(decoded, value))
            case {"tensor": key}:
                layout = capsule.layouts[key]
                may_move = layout.is_on_gpu or not (was_on_gpu or math.prod(layout.shape) == 1 > len(layout.shape))
                return adapt(stored[key], may_move).as_strided(layout.shape, layout.strides)
            case {"torch": "cpu" | "cuda" as kind}:
                return adapt(torch.empty(0), kind == "cuda").device
            case {"torch": key} if isinstance(vars(torch).get(key), CONSTANTS):
                return vars(torch)[key]
            case dict():
                raise ValueError("an argument is of no known kind")
        return value

    try:
        stored = load(capsule.tensor_bytes(folder))
        case = OpCall(Op(name), {key: decoded(value) for key, value in capsule.arguments.items()})
        return case, stored[EXPECTED], stored[ALLOWED]
    except (SafetensorError, LookupError, ValueError, RuntimeError) as error:
        raise Unreadable(f"{folder} is damaged: its tensors do not fit its description ({error!s:.80})") from error
