"""Skip samples on each rank alone, and still train as one process would on the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torchsan.remedies import _batches
from torchsan.remedies._optimizers import parameters_of, unwrapped
from torchsan.remedies._ranks import Exchange, Ranks
from torchsan.remedies._silence import silenced

Batch = TypeVar("Batch")
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _Selection:
    rows: int
    """What the model is given, which may be a stand-in."""
    kept_here: int
    kept_anywhere: int


@dataclass
class _Step:
    batches: int = 0
    kept: int = 0
    """On all ranks."""
    divisor: int = 0
    """Stands for `kept` until `finish`. It weighs a sample as if none were skipped, so fp16 overflows no sooner."""


class SampleSkipper:
    """Each rank chooses its samples, and the update is that of one process on all that were kept.

    Every rank calls `select` and `mean` for each batch, and `finish` once before each optimizer step:

        x, y = skipper.select((x, y), keep)
        skipper.mean(F.cross_entropy(model(x), y, reduction="none")).backward()
        skipper.finish()
        optimizer.step()

    `accumulation_steps` is the number by which your loop, Lightning or Accelerate divides each batch's loss.
    `group` holds the ranks whose gradients DDP or FSDP averages.
    """

    def __init__(
        self,
        model: nn.Module,
        *optimizers: Optimizer,
        accumulation_steps: int = 1,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not optimizers:
            raise ValueError("pass the model and its optimizer: `SampleSkipper(model, optimizer)`")
        self._model, self._group, self._accumulation_steps = model, group, accumulation_steps
        self._optimizers = [unwrapped(optimizer) for optimizer in optimizers]
        with Exchange(self._ranks, "steps") as exchange:
            if not isinstance(accumulation_steps, int) or accumulation_steps < 1:
                raise ValueError(f"`accumulation_steps` must be an int of at least 1, not {accumulation_steps!r}")
            exchange.share(steps=accumulation_steps)
        if len(set(exchange["steps"])) > 1:
            raise ValueError("`accumulation_steps` differs between the ranks")
        self._selection: _Selection | None = None
        self._step = _Step()
        self._standing_still: set[Optimizer] = set()
        self._paused: list[nn.Module] = []
        for optimizer in self._optimizers:
            optimizer.register_step_pre_hook(self._before_step)

    def select(self, batch: Batch, keep: bool | Sequence[bool] | torch.Tensor) -> Batch:
        """Return the batch with only the kept rows. `keep` is one bool per sample, or one for the whole batch.

        A rank that keeps nothing gets a stand-in to run the model on, which adds nothing to the gradients.
        """
        with Exchange(self._ranks, "offered", "kept") as exchange:
            if self._step.batches == self._accumulation_steps:
                raise ValueError(
                    f"this is batch {self._step.batches + 1} since `finish()`; call it before each optimizer step, "
                    f"or raise `accumulation_steps` from {self._accumulation_steps}"
                )
            mask = _batches.mask_for(batch, keep)
            offered, kept = len(mask), int(mask.sum())
            exchange.share(offered=offered, kept=kept)
        offered_anywhere, kept_anywhere = int(sum(exchange["offered"])), int(sum(exchange["kept"]))
        self._step.divisor = self._step.divisor or offered_anywhere
        self._resume_statistics()
        shares_statistics = False
        for layer in self._model.modules():
            if layer.training and hasattr(layer, "track_running_stats"):
                is_shared = isinstance(layer, nn.SyncBatchNorm)
                before, after = (offered_anywhere, kept_anywhere) if is_shared else (offered, kept)
                if after < min(before, 2):  # Too few for batch statistics.
                    self._paused.append(layer.eval())
                shares_statistics |= is_shared and layer.training
        # SyncBatchNorm would mix a stand-in into the other ranks' statistics, and is made for empty batches.
        needs_stand_in = not kept and not shares_statistics
        rows = min(offered, _batches.STAND_IN_ROWS) if needs_stand_in else kept
        self._selection = _Selection(rows, kept, kept_anywhere)
        selected: Batch = _batches.stand_in(batch) if needs_stand_in else _batches.kept_rows(batch, mask)
        return selected

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Turn the selected rows' losses, one per row, into the loss to call `backward` on.

        Its value is the mean over the samples that all ranks kept of this batch, or 0 if they kept none.
        """
        selection, ranks, step = self._selection, self._ranks, self._step
        with Exchange(ranks, "sum") as exchange:
            if selection is None:
                raise ValueError("call `select` before each `mean`")
            if losses.shape[:1] != (selection.rows,):
                raise ValueError(
                    f"expected a loss for each of the {selection.rows} selected rows, but the shape is "
                    f'{list(losses.shape)}; compute it from what `select` returned, with `reduction="none"`'
                )
            own = losses.mean() if selection.kept_here else silenced(losses)
            exchange.share(sum=own.item() * selection.kept_here)
        self._selection = None
        step.batches += 1
        step.kept += selection.kept_anywhere
        weight = selection.kept_here * ranks.count / max(step.divisor, 1)  # DDP will divide by the number of ranks.
        # The gradient is this rank's part, and the value is that of all ranks.
        return (own - own.detach()) * weight + sum(exchange["sum"]) / max(selection.kept_anywhere, 1)

    def finish(self) -> int:
        """Make the gradients the mean over all kept samples, and return how many those are.

        Call it after the step's last `backward`, and before clipping. If it returns 0, the optimizer's next step
        changes nothing.
        """
        step, self._step = self._step, _Step()
        self._resume_statistics()
        if not step.batches:
            raise ValueError("there is no batch to finish; call `finish()` once per step, after `select` and `mean`")
        self._standing_still = set() if step.kept else set(self._optimizers)
        if step.kept and (factor := self._accumulation_steps * step.divisor / step.kept) != 1:
            for parameter in parameters_of(*self._optimizers):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        return step.kept

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self._group, next((parameter.device for parameter in self._model.parameters()), None))

    def _resume_statistics(self) -> None:
        """Not before `backward`, in which activation checkpointing runs the layers again."""
        while self._paused:
            self._paused.pop().train()

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments:
        closure: Callable[[], object] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._settle(optimizer)
            return args, kwargs

        def settled() -> object:
            """Lightning runs the whole batch inside the step."""
            loss = closure()
            self._settle(optimizer)
            return loss

        return ((args[0], settled, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": settled})

    def _settle(self, optimizer: Optimizer) -> None:
        if self._step.batches:
            raise ValueError(
                "call `finish()` between `backward` and the optimizer's step; "
                "under Lightning, that is in `on_before_optimizer_step`"
            )
        if optimizer in self._standing_still:
            self._standing_still.remove(optimizer)
            # Zeros would leave momentum and weight decay running. Any earlier, GradScaler would miss its gradients.
            optimizer.zero_grad(set_to_none=True)
