"""What the training loop does. None of these is published from compiled code, or while a CUDA graph is captured."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchsan.probe.code.frames import Stack
from torchsan.probe.events.faults import Failure


@dataclass(slots=True)
class PassBegins:
    """The script begins to iterate over a DataLoader."""

    loader: Any


@dataclass(slots=True)
class BatchRequested:
    """A DataLoader is about to fetch a batch, or to wait for one."""


@dataclass(slots=True)
class Batch:
    """A DataLoader has handed out a batch."""

    batch: Any
    position: int
    """The batch's number in its epoch, from 1."""
    loader: "DataLoader[Any] | None" = None


@dataclass(slots=True)
class NoBatch:
    """A DataLoader has ended, or failed."""

    is_end: bool


@dataclass(slots=True)
class ModelCall:
    """A module is called from outside any other, or by the user's own code under a framework's module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_outermost: bool
    is_users: bool


class InferenceCall(ModelCall):
    """The module is in evaluation mode, or gradients are off."""


@dataclass(slots=True)
class ModelReturned:
    call: ModelCall
    output: Any


@dataclass(slots=True)
class ModelFailed:
    call: ModelCall


@dataclass(slots=True)
class CallFailed:
    """A function of torch's has raised, and the script may yet catch the error."""

    error: Exception
    name: str
    arguments: tuple[Any, ...]


@dataclass(slots=True)
class Wrote:
    """A function of torch's, or a module with `inplace=True`, has changed a tensor or a list of them.

    With gradients disabled, a function's write is told only in sampled steps.
    """

    target: Any
    module: nn.Module | None = None


@dataclass(slots=True)
class Traced:
    """A function of torch's, an autograd Function or a module has returned, in a sampled step or after `tell_calls`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    """For a call that writes into its first argument, that argument."""
    operands: list[Tensor]
    writes: bool
    module: nn.Module | None


@dataclass(slots=True)
class LossCalled:
    """One of torch's loss functions has returned."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Tensor


@dataclass(slots=True)
class LossScaled:
    scaler: torch.amp.GradScaler
    loss: Any


@dataclass(slots=True)
class Backward:
    """A backward pass begins, outside any other."""

    outputs: list[Tensor]
    seeds: Any
    """The gradients that it starts from, or None for a loss."""


@dataclass(slots=True)
class BackwardEnded:
    backward: Backward
    optimizers: list[Optimizer]
    """All that are watched."""


@dataclass(slots=True)
class CompiledBackwardEnded:
    """A backward pass has ended within a compiled function, from which no other event of the loop comes."""

    outputs: list[Tensor]


class BeforeCompiledUpdate:
    """A compiled function is about to run that may update the weights."""


@dataclass(slots=True)
class CompiledCallEnded:
    """A compiled function has ended that has trained, or was expected to."""

    stepped: list[Optimizer]
    has_passed: bool
    """It made a backward pass."""


@dataclass(slots=True)
class CompiledStep:
    """An optimizer has stepped within compiled code."""

    optimizer: Optimizer


@dataclass(eq=False)
class BackwardFailed(Failure):
    backward: Backward


@dataclass(slots=True)
class GradientsReturned:
    """`autograd.grad` has returned, outside any backward pass."""

    inputs: Any
    gradients: Any
    outputs: Any = None


@dataclass(slots=True)
class GraphUsed:
    """A pass of `backward` or `autograd.grad` has ended, and the nodes that it went through are marked with this."""

    stack: Stack
    step: int
    number: int
    creates_graph: bool


@dataclass(slots=True)
class ZeroGrad:
    """The gradients of an optimizer or a module are about to be cleared."""

    owner: Optimizer | nn.Module


@dataclass(slots=True)
class Clipped:
    """Gradients have been clipped to a norm or a value."""

    given: Any
    parameters: list[Tensor]
    limit: Any


@dataclass(slots=True)
class ClippedByNorm:
    """Gradients have been scaled, off the tape, by a norm that the script has given."""

    norm: Tensor


@dataclass(slots=True)
class OptimizerCreated:
    optimizer: Optimizer


@dataclass(slots=True)
class StepCalled:
    """An optimizer's `step` begins. Its closure has yet to run."""

    optimizer: Optimizer


@dataclass(slots=True)
class BeforeUpdate:
    """The gradients are there, and the optimizer is about to change the weights."""

    optimizer: Optimizer


@dataclass(slots=True)
class Step:
    """An optimizer has changed the weights."""

    optimizer: Optimizer
    count: int


@dataclass(slots=True)
class StepByHand:
    """A script that has no optimizer has begun to update its weights from their gradients."""

    count: int


@dataclass(slots=True)
class ScalerStepped:
    scaler: torch.amp.GradScaler
    has_called_optimizer: bool


@dataclass(slots=True)
class SchedulerStepped:
    scheduler: Any


@dataclass(slots=True)
class OtherThreadStepped:
    """An optimizer has stepped in a thread that is not watched, because another trains beside it."""


@dataclass(slots=True)
class CaptureStarting:
    """A CUDA graph is about to be captured. Until that ends, no value may be read from a GPU."""


@dataclass(slots=True)
class ModeEnded:
    """Calls into torch can no longer be seen in this episode."""

    reason: str


@dataclass(slots=True)
class Swapping:
    """`swap_tensors` is about to run, as in `Module.to`. It refuses a tensor to which there is a weak reference."""
