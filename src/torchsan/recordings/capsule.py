"""A capsule: one call of one op, its tensors, and a script for people who have no torchsan."""

import hashlib
import os
import re
from dataclasses import dataclass
from typing import Any

from torchsan.recordings.records import Miss, Phase
from torchsan.stored.files import Unreadable, open_stored

FORMAT = 1
DESCRIPTION, TENSORS, SCRIPT = "capsule.json", "tensors.safetensors", "reproduce.py"
EXPECTED, ALLOWED = "expected result", "allowed error"
ATTEMPTS, SECONDS = 10_000, 2
"""A replay repeats the call up to either limit, for a fault that strikes only now and then."""
MOST_TENSOR_BYTES = 1 << 30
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
    """The settings that the call ran under, without `env.` and `python=`, which could run code."""
    tensors_sha256: str
    own_values: list[str] | None = None
    """The arguments that hold values of the user's, and not only made-up ones. In older capsules, None: all do."""
    format: int = FORMAT

    def tensor_bytes(self, folder: str) -> bytes:
        with open_stored(os.path.join(os.path.realpath(folder), TENSORS), MOST_TENSOR_BYTES) as file:
            content = file.read(os.fstat(file.fileno()).st_size)
        if hashlib.sha256(content).hexdigest() != self.tensors_sha256:
            raise Unreadable(f"{folder} is damaged or truncated: {TENSORS} has changed since it was written")
        return content


@dataclass(frozen=True)
class Replayed:
    """What the process that replays a capsule tells the command."""

    attempts: int = 0
    miss: Miss | None = None
    refusal: str | None = None
