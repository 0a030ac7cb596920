"""A capsule: one call of one op, its tensors, and a script for people who have no torchsan."""

import hashlib
import math
import os
import re
from dataclasses import dataclass
from typing import Any, Self

from torchsan.recordings.files import Unreadable, open_inside, read_record
from torchsan.recordings.records import Miss, Phase

FORMAT = 1
DESCRIPTION, TENSORS, SCRIPT = "capsule.json", "tensors.safetensors", "reproduce.py"
EXPECTED, ALLOWED = "expected result", "allowed error"
ATTEMPTS, SECONDS = 10_000, 2
"""A replay repeats the call up to either limit, for a fault that strikes only now and then."""
MOST_TENSOR_BYTES = 1 << 30
MOST_ELEMENTS = 1 << 28
MOST_DIMENSIONS = 64
OP = re.compile(r"\w{1,100}\.\w{1,100}", re.ASCII)
SETTING = re.compile(r"cpu|cuda|threads=\d+|mkldnn=off|tf32=o(n|ff)|flush-denormal")


@dataclass(frozen=True)
class TensorLayout:
    """How a stored run of elements is viewed. Some faults strike only one layout."""

    shape: list[int]
    strides: list[int]
    is_on_gpu: bool


@dataclass(frozen=True)
class Capsule:
    op: str
    """An ATen operator and its overload, such as "add.Tensor"."""
    arguments: dict[str, Any]
    """Each is a plain value, {"tensor": NAME}, {"torch": NAME} for a dtype, layout or device, or a list of those."""
    layouts: dict[str, TensorLayout]
    result: int
    """Which of the call's results is wrong: first come the arguments that it writes to, then what it returns."""
    rounding: float
    """The epsilon on which the stored tolerance rests."""
    phase: Phase
    step: int
    torch: str
    settings: list[str]
    """Those that the call ran under, without `env.` and `python=`, which could run code."""
    tensors_sha256: str
    own_values: list[str] | None = None
    """The arguments that hold values of the user's, and not only made-up ones. In older capsules, None: all do."""
    format: int = FORMAT

    @classmethod
    def read(cls, folder: str) -> Self:
        if not os.path.lexists(os.path.join(folder, DESCRIPTION)):
            raise Unreadable(f"{folder} is not a capsule: it has no {DESCRIPTION}")
        capsule = read_record(cls, folder, DESCRIPTION, version=FORMAT)
        if not OP.fullmatch(capsule.op) or not capsule.rounding > 0:
            raise Unreadable(f"{folder} is damaged: it does not describe a call of an op")
        if not all(map(SETTING.fullmatch, capsule.settings)):
            raise Unreadable(f"{folder} is damaged: it asks for a setting that a capsule may not have")
        if not all(map(_is_sane, capsule.layouts.values())):
            raise Unreadable(f"{folder} describes a tensor that is malformed, or has over {MOST_ELEMENTS} elements")
        for value in capsule.arguments.values():
            if not all(map(capsule._is_plain, value if isinstance(value, list) else [value])):
                raise Unreadable(f"{folder} is damaged: an argument is neither a plain value nor one of its tensors")
        capsule.tensor_bytes(folder)
        return capsule

    def tensor_bytes(self, folder: str) -> bytes:
        with open_inside(folder, TENSORS) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MOST_TENSOR_BYTES:
                raise Unreadable(f"the tensors in {folder} take more than {MOST_TENSOR_BYTES >> 30} GB")
            content = file.read(size)
        if hashlib.sha256(content).hexdigest() != self.tensors_sha256:
            raise Unreadable(f"{folder} is damaged or truncated: {TENSORS} has changed since it was written")
        return content

    def _is_plain(self, value: Any) -> bool:
        match value:
            case {"tensor": str(name)}:
                return name in self.layouts
            case {"torch": str()}:
                return "tensor" not in value
        return not isinstance(value, list | dict)


@dataclass(frozen=True)
class Replayed:
    """What the process that replays a capsule tells the command."""

    attempts: int = 0
    miss: Miss | None = None
    refusal: str | None = None


def _is_sane(layout: TensorLayout) -> bool:
    return (
        len(layout.shape) == len(layout.strides) <= MOST_DIMENSIONS
        and all(0 <= number <= MOST_ELEMENTS for number in (*layout.shape, *layout.strides))
        and math.prod(layout.shape) <= MOST_ELEMENTS
    )
