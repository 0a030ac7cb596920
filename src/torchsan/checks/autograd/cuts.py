"""Remember, in sampled steps, why each tensor that has no graph has none."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchsan.checks.check import on
from torchsan.compat.internals import no_torch_function, own_parameters
from torchsan.probe.code.frames import Stack, user_stack
from torchsan.probe.core import When
from torchsan.probe.events.loop import GraphUsed, Traced
from torchsan.probe.loop.progress import MOST_CALLS_FOLLOWED
from torchsan.probe.tensors.facts import StorageFacts, facts_of
from torchsan.probe.tensors.origins import storages_of
from torchsan.probe.values import tensors_among

TO_HOST = ("item", "__float__", "tolist", "numpy")
FROM_HOST = ("tensor", "as_tensor", "new_tensor")
FREEZE = ("requires_grad", "requires_grad_")
NO_GRAD, INFERENCE, FROZEN = "no_grad", "inference_mode", "frozen"


class Cut(NamedTuple):
    """Why a tensor has no graph: the name of the function that dropped it, or one of the constants above."""

    how: str
    stack: Stack
    switched_off: Stack = ()


def facts(tensor: Tensor) -> StorageFacts:
    return facts_of(next(storages_of(tensor), None))


class Cuts:
    def __init__(self) -> None:
        self.latest_read: Cut | None = None
        """The latest number that was taken out of a graph, or out of what was cut off from one."""
        self._switched_off: Stack | None = None
        self._calls = 0

    @on(GraphUsed, when=When.SAMPLED)
    def pass_ended(self, _: GraphUsed) -> None:
        self._calls = 0

    @on(Traced, when=When.SAMPLED)
    def called(self, call: Traced) -> None:
        """Hand on, from operands to results that have no graph, why they have none."""
        self._calls += 1
        if torch.is_grad_enabled():
            self._switched_off = None
        elif self._switched_off is None:
            self._switched_off = user_stack()
        if self._calls > MOST_CALLS_FOLLOWED or call.name == "grad":
            return
        with no_torch_function():
            made = tensors_among(call.args[:1] if call.name in FREEZE and call.args[1:] else [call.result])
            made = [tensor for tensor in made if not tensor.requires_grad]
            if not made and call.name not in TO_HOST:
                return
            weights = own_parameters(call.module).values() if call.module is not None else ()
            operands = [*tensors_among(weights), *call.operands]
            cut = self._cut_by(call, operands)
            self.latest_read = (cut or self.latest_read) if call.name in TO_HOST else self.latest_read
            for known in map(facts, made):
                known.cut = known.cut or cut if call.module is not None else cut or known.cut

    def _cut_by(self, call: Traced, operands: list[Tensor]) -> Cut | None:
        if torch.is_inference_mode_enabled():
            return Cut(INFERENCE, user_stack(), self._switched_off or ())
        if call.name in FREEZE:
            return Cut(FROZEN, user_stack())
        is_shape_only = call.name.endswith("_like") or (call.name.startswith("new_") and call.name not in FROM_HOST)
        if not is_shape_only and any(each.requires_grad for each in operands):
            return Cut(call.name if self._switched_off is None else NO_GRAD, user_stack(), self._switched_off or ())
        inherited = next(filter(None, (facts(each).cut for each in operands if not is_shape_only)), None)
        return inherited or (self.latest_read if call.name in FROM_HOST else None)
