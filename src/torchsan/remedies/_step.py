"""Weigh the gradients of one optimizer step by how many samples each rank kept of each batch.

The step's total is known only at its end. So each batch gets a share in proportion to its count, and `finish` divides
by the sum of the shares. Terms that are added to a batch's loss get that share too, so that the division leaves them
their size.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from torchsan.remedies._graph import inputs_of, operations
from torchsan.remedies._loss import watched
from torchsan.remedies._silence import Gradients, Silence, times

UNEVEN_PENALTY = (
    "a term outside `mean` gave gradients in only some batches of this step, or before its first, so it cannot be "
    "weighed; add it to the loss of every batch, or call its own `backward()` after `finish()`"
)
TERM_OF_ROWS = (
    "a term that is computed from the rows cannot be weighed here; compute it for each loss, and pass it through "
    "`mean`: `skipper.mean(losses + term) + penalty`"
)


@dataclass(eq=False)
class _Batch:
    count: int
    """Of the losses on all ranks."""
    share: float
    has_gradients: bool = False
    joined: int = 0
    """How often terms outside `mean` reached a parameter in the batch's own backward pass."""
    apart: int = 0
    """How often they did in other passes."""


@dataclass(frozen=True)
class _Mean:
    batch: _Batch
    counts: tuple[int, ...]
    """By rank."""
    weight: float
    is_masked: bool


class Step:
    """The batches between two calls of `finish`."""

    def __init__(self, parameters: set[torch.Tensor], accumulation_steps: int) -> None:
        self._parameters, self._length = parameters, accumulation_steps
        self.batches: list[_Batch] = []
        self._means: dict[Node, _Mean] = {}
        self._silence = Silence(parameters)
        self._hooks: dict[Node, RemovableHandle] = {}  # A leaf's node lives only while it is held.
        self._full_count = 0.0
        self._root_weight = 1.0
        self._in_own_pass = self._has_old_gradients = self._has_misweighed_rows = self._has_ended = False

    def add_batch(self, count: int, kept_fraction: float) -> None:
        if self._length == 1:
            self.batches.append(_Batch(count, share=float(kept_fraction > 0)))
            return
        if count and not self._full_count:
            self._full_count = count / kept_fraction  # A sample weighs as if none were skipped, which suits fp16.
        if not self.batches:
            for parameter in self._parameters:
                if parameter.requires_grad:
                    leaf = get_gradient_edge(parameter).node
                    self._hooks[leaf] = leaf.register_prehook(self._weigh_other_pass)
        self.batches.append(_Batch(count, share=count and count / self._full_count))
        self._in_own_pass = False

    def add_mean(
        self, own: torch.Tensor, value: float, counts: tuple[int, ...], rank: int, is_masked: bool
    ) -> torch.Tensor:
        """Return a loss with the given value, and with the gradient of `own` as this rank's part of the last batch."""
        batch = self.batches[-1]
        if self._length > 1 and sum(counts) != batch.count:
            raise ValueError("with `accumulation_steps`, each `mean` of a batch must get the same `where`")
        loss = own - own.detach() + value
        if (node := loss.grad_fn) is not None:
            # DDP will divide by the number of ranks.
            mean = _Mean(batch, counts, batch.share * counts[rank] * len(counts) / max(sum(counts), 1), is_masked)
            self._means[node] = mean
            node.register_prehook(partial(self._weigh_mean, mean))
            if counts[rank]:
                self._silence.spare(node)
            else:
                self._silence.mute([node])
        return watched(loss, self._backward, is_stand_in=not counts[rank])

    @property
    def has_penalty_once(self) -> bool:
        """Whether terms outside `mean` came in the last batch alone."""
        return self._is_once("joined") or self._is_once("apart")

    def end(self, expects_penalty_once: bool) -> float:
        """Remove the hooks, and return the factor for the gradients. Raise if a term could not be weighed."""
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._silence.end()
        self._means.clear()
        self._has_ended = True
        batches = [batch for batch in self.batches if batch.has_gradients]
        total = sum(batch.share for batch in batches)
        factor = self._length / total if total else 1.0
        if total and any(abs(batch.share * factor - 1) > 1e-12 for batch in batches):
            for kind in "joined", "apart":
                counts = {getattr(batch, kind) for batch in batches}
                # A step of one batch does not show whether its penalty is meant for each batch or for the step.
                is_unclear = expects_penalty_once and len(batches) == 1 and any(counts)
                if (len(counts) > 1 or is_unclear) and not self._is_once(kind):
                    raise ValueError(UNEVEN_PENALTY)
        if self._has_old_gradients and factor != 1:
            raise ValueError(UNEVEN_PENALTY)
        if self._has_misweighed_rows:
            raise ValueError(TERM_OF_ROWS)
        return factor

    def _is_once(self, kind: str) -> bool:
        *earlier, last = self.batches
        others = [batch for batch in earlier if batch.has_gradients and not getattr(batch, kind)]
        return len(others) == self._length - 1 > 0 and bool(getattr(last, kind))

    def _average_share(self, batches: set[_Batch], kind: str) -> float:
        """The weight of a penalty. One that comes once, in the last batch, stands for the whole step."""
        shares = [batch.share for batch in self.batches if batch in batches or self._is_once(kind)]
        return sum(shares) / len(shares)

    @contextmanager
    def _backward(self, roots: list[torch.Tensor]) -> Iterator[None]:
        """Weigh the whole loss where the pass starts. Each mean then takes only what is left of its own weight."""
        try:
            with ExitStack() as hooks:
                self._root_weight = weight = self._weight_of([root.grad_fn for root in roots if root.grad_fn])
                self._begin_own_pass()
                for root in roots if weight != 1 else ():
                    hooks.enter_context(root.register_hook(lambda gradient: times((gradient,), weight)[0]))
                yield
        finally:
            self._root_weight, self._in_own_pass = 1.0, False

    def _weight_of(self, roots: list[Node]) -> float:
        """The weight for the terms that were added to the means. It is 1 if there are none."""
        outside = [child for node in operations(roots, stop_at=self._means) for child in inputs_of(node)]
        means = {node: self._means[node] for node in outside if node in self._means}
        if not means or all(inputs_of(node) for node in outside):
            return 1.0
        of_rows = operations(means)
        outside = [child for node in operations(roots, stop_at=of_rows) for child in inputs_of(node)]
        leaves = [node.variable for node in outside if hasattr(node, "variable")]
        batches = {mean.batch for mean in means.values()}
        for batch in batches:
            batch.joined += len(leaves)
        has_term_of_rows = any(node in of_rows and node not in means for node in outside)
        # Beside `where`, nothing tells whether such a term is a mean over rows or over tokens.
        if any(mean.is_masked and len(mean.counts) * self._length > 1 for mean in means.values()):
            self._has_misweighed_rows |= has_term_of_rows
        # A shard's gradient is not averaged over the ranks, so it needs one weight on all of them.
        reaches_shards = any(hasattr(leaf, "device_mesh") for leaf in leaves)
        if len(set(means.values())) == 1 and not reaches_shards and not self._is_once("joined"):
            weight = next(iter(means.values())).weight
        else:
            weight = self._average_share(batches, "joined")
            if any(abs(mean.weight - weight) > 1e-12 for mean in means.values()):
                self._has_misweighed_rows |= has_term_of_rows
        if not weight:
            self._silence.mute(roots)
        return weight

    def _begin_own_pass(self) -> None:
        is_first = not self._in_own_pass and not any(batch.has_gradients or batch.apart for batch in self.batches)
        if is_first and self._length > 1:
            self._has_old_gradients = _has_any_gradient(self._parameters)
        self._in_own_pass = True

    def _weigh_mean(self, mean: _Mean, gradients: Gradients) -> Gradients:
        if self._has_ended and not mean.batch.has_gradients:
            raise ValueError("call `backward` before `finish()`")
        self._begin_own_pass()  # A pass from a plain tensor comes here without `_backward`.
        mean.batch.has_gradients = True
        return times(gradients, mean.weight and mean.weight / self._root_weight)

    def _weigh_other_pass(self, gradients: Gradients) -> Gradients | None:
        """Weigh a term that has a backward pass of its own as part of the last batch."""
        if self._in_own_pass:
            return None
        self.batches[-1].apart += 1
        return times(gradients, self._average_share({self.batches[-1]}, "apart"))


def _has_any_gradient(parameters: set[torch.Tensor]) -> bool:
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return any(getattr(gradient, "to_local", gradient.detach)().any() for gradient in gradients)
