"""See `backward` fail, also where the script catches the error."""

from collections.abc import Callable
from typing import Any

import torch

from torchsan.probe.faults import Failure, forgives
from torchsan.probe.patches import Patches

NOT_A_SCALAR = "grad can be implicitly created only for scalar outputs"


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "backward", _backward)


def _backward(original: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(tensors, *args, **kwargs)
    except RuntimeError as error:
        can_go_on = NOT_A_SCALAR in str(error) and isinstance(tensors, torch.Tensor)
        if not forgives(Failure.of(error, can_go_on=can_go_on)):
            raise
        original(tensors.mean(), *args, **kwargs)
