"""Events about the program that are neither errors nor part of the training loop."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchsan.probe.code.frames import Site
from torchsan.probe.code.scene import Scene


@dataclass
class Exit:
    """The interpreter is shutting down."""


@dataclass
class Crash:
    """An error, or `--steps`, is ending the process."""


@dataclass
class Enough:
    """A trace has all that it needs, so the run may stop as at `--steps`."""


@dataclass
class Uncaught:
    """This error is about to end the process, and is not explained yet."""

    error: BaseException


@dataclass
class Unexplained:
    """No check has explained the error that ends the process."""

    errors: list[BaseException]
    """That error, then those that it was raised from."""


@dataclass
class HandedOver:
    """The user's call, such as `trainer.fit()`, lets a framework run the loop."""

    site: Site
    runner: str
    """The class that runs it."""
    file: str
    settings: ast.expr
    """The call in that file which configures the runner."""


@dataclass
class RankLeaving:
    """The rank's log is about to end."""


@dataclass
class Collective:
    operation: str
    group: int
    role: str
    tensors: list[torch.Tensor]
    frames: list[FrameType]
    """Those of torch and of libraries, from the call to the user's code."""


@dataclass
class LoadedOntoGpu:
    index: int
    scene: Scene = field(default_factory=Scene.here)


@dataclass
class TensorAssigned:
    """A tensor became a plain attribute of a module, outside any forward pass."""

    module: nn.Module
    name: str
    tensor: torch.Tensor


@dataclass
class SettingChanging:
    """The script is about to replace a number or the like that a module holds, such as a temperature."""

    module: nn.Module
    name: str
    before: object


@dataclass
class NonLeafGradientRead:
    tensor: torch.Tensor
    site: Site


@dataclass
class ModuleReturn:
    """A module has returned, and during its call a GPU's values were written into CPU memory."""

    module: nn.Module
    inputs: list[torch.Tensor]
    output: Any
    scene: Scene = field(default_factory=Scene.here)


@dataclass
class StateLoaded:
    module: nn.Module
    state: Mapping[str, Any]
    result: Any
    """The missing and the unexpected keys."""
    scene: Scene = field(default_factory=Scene.here)


@dataclass
class StateTaken:
    """`state_dict` has returned, and not to that of an outer module."""

    module: nn.Module
    state: Any


@dataclass
class Saved:
    saved: Any


@dataclass
class SetToEval:
    module: nn.Module


@dataclass
class AutocastEntered:
    """An autocast block begins, outside any other."""


@dataclass
class Seeded:
    """`torch.manual_seed` is called."""


@dataclass
class CompileSkipped:
    scene: Scene = field(default_factory=Scene.here)


@dataclass
class StoodIn:
    """torchsan has put a stand-in in the place of a library that needs a real GPU."""

    name: str
    instead: str
    scene: Scene = field(default_factory=Scene.here)


@dataclass
class Unchecked:
    """The run relies on something that torchsan cannot check. The report gives this sentence, once."""

    remark: str


class MadeUpRead:
    """Under `--full-size`, the script reads a value that was never computed."""


class MadeUpSaved:
    """Under `--full-size`, the script saves such values."""


@dataclass
class Unsupported:
    what: str
    fix: str
    scene: Scene = field(default_factory=Scene.here)
